"""LoRA on a Llama under Trainer, with checkpointing, padded batches and a loader's workers."""

import random
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import Trainer, TrainingArguments

from gpu_check.jobs import llama, progress

_BATCH = 4


def _padded(texts: list[Tensor]) -> dict[str, Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    ids = torch.nn.functional.pad(ids, (0, -ids.shape[1] % llama.PADDING))
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def main() -> None:
    options, rng, log = progress.arguments(), random.Random(0), progress.Progress()
    adapters = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(llama.model(torch.bfloat16, tiny=options.tiny), adapters)
    model.register_forward_hook(lambda _model, _inputs, output: log.add(output.loss))
    lengths = (8 + int(rng.lognormvariate(5.8, 0.7)) for _ in range(_BATCH * options.steps))
    texts = [llama.text(rng, min(length, llama.LONGEST)) for length in lengths]
    with tempfile.TemporaryDirectory() as folder, progress.preferring_cudnn():
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=_BATCH,
            max_steps=options.steps,
            learning_rate=3e-4,
            bf16=True,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            dataloader_num_workers=2,
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model=model, args=settings, train_dataset=texts, data_collator=_padded).train()
    log.save(options.facts)


if __name__ == "__main__":
    main()
