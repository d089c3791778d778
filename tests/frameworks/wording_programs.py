"""A program for each wording that is too slow for `make test`, or needs a library that it lacks."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from advice_programs import accelerated, deep, llama, rows, with_trainer
from following import SMALL, fitting, follows
from lowtide._simulated.script import libraries, values


def launch(ranks):
    """As the first of so many ranks. Libraries remember their groups, so this one lasts for the test."""
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def wide_llama(layers, **sizes):
    """Each layer has 16 MiB of weights."""
    return llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=layers, **sizes)


# Transformers


@follows("load_smaller:transformers")
def from_pretrained(fixed):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        config = wide_llama(1).config
        config.num_hidden_layers = 70
        config.save_pretrained(folder)
        torch.save({}, f"{folder}/pytorch_model.bin")
        kind = torch.bfloat16 if fixed else torch.float32
        transformers.LlamaForCausalLM.from_pretrained(
            folder, dtype=kind, device_map="cuda", use_kernels=False
        )


@follows("fused:trainer")
def trainers_temporaries(fixed):
    with_trainer(wide_llama(14), 2, 8, optim="adamw_torch_fused" if fixed else "adamw_torch")


@follows("less_state:trainer")
def trainers_adafactor(fixed):
    with_trainer(wide_llama(20), 2, 8, optim="adafactor" if fixed else "adamw_torch_fused")


@follows("less_state:trainer")
def trainers_8_bit_adam(fixed):
    with_trainer(wide_llama(20), 2, 8, optim="adamw_8bit" if fixed else "adamw_torch_fused")


@follows("loss:liger")
def trainers_logits(fixed):
    with_trainer(llama(vocab_size=32000), 8, 512, use_liger_kernel=fixed)


@follows("sync:trainer")
def trainers_accumulation(fixed):
    launch(16)
    with_trainer(
        wide_llama(56),
        *(512, 8),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        fsdp=True,
        fsdp_config={"version": 2},
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": fixed}},
    )


# Accelerate


@follows("sync:accelerate")
def accelerates_accumulation(fixed):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import GradientAccumulationPlugin

    launch(16)
    accelerator = Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=1 << 20
        ),
        gradient_accumulation_plugin=GradientAccumulationPlugin(2, sync_each_batch=fixed),
    )
    accelerated(accelerator, nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))), rows(8, 4096))


# TRL


def with_trl(method, model, columns, options, **arguments):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "pad": 1, "end": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(folder, max_steps=1, **quiet, **options),
            train_dataset=datasets.Dataset.from_list([columns] * 64),
            processing_class=tokenizer,
            **arguments,
        ).train()


@follows("shorter:trl")
def sfts_long_sample(fixed):
    options = {"per_device_train_batch_size": 1, "max_length": fitting()[1] if fixed else 65536}
    with_trl("SFT", wide_llama(4), {"text": "a " * 65536}, options)


def with_grpo(model, prompt=4, **options):
    def reward(completions, **_):
        return [0.0] * len(completions)

    model.generation_config.use_cache = True
    libraries.stand_in()
    with values.TrueValues():  # Generation ends by the values of tensors.
        with_trl(
            "GRPO", model, {"prompt": "a " * prompt}, {"num_generations": 2, **options}, reward_funcs=reward
        )


@follows("cache:grpo")
def grpos_cache(fixed):
    model = llama(num_hidden_layers=16, num_attention_heads=4, head_dim=128)
    with_grpo(
        model,
        generation_batch_size=96,
        max_completion_length=2 if fixed else 128,
    )


@follows("fewer:grpo")
def grpos_prompts(fixed):
    options = {"generation_batch_size": 8 if fixed else 128, "max_completion_length": 2}
    with_grpo(wide_llama(2), prompt=512, **options)


@follows("shorter:grpo")
def grpos_long_completion(fixed):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    model = llama(hidden_size=4, head_dim=8, intermediate_size=3 << 16, num_hidden_layers=1)
    with_grpo(model, **options, max_completion_length=4 if fixed else 896)


# DeepSpeed


def allow_for_the_failed_engine():
    """DeepSpeed never frees all of it, and a user would try the fix in a new process."""
    torch.cuda.set_per_process_memory_fraction(
        SMALL + torch.cuda.memory_allocated() / torch.cuda.mem_get_info()[1]
    )


def with_deepspeed(model, batch, ranks=1, accumulation=1, **zero):
    import deepspeed

    for_a_small_card = {
        "reduce_bucket_size": 1 << 22,
        "stage3_max_reuse_distance": 1 << 25,
        "stage3_prefetch_bucket_size": 1 << 23,
    }
    config = {
        "train_micro_batch_size_per_gpu": len(batch),
        "gradient_accumulation_steps": accumulation,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "fused": True}},
        "zero_optimization": {"stage": 2, **for_a_small_card, **zero},
    }
    launch(ranks)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    try:
        for _ in range(2 * accumulation):
            engine.backward(engine(batch.bfloat16()).sum())
            engine.step()
    finally:
        engine.destroy()


@follows("batch:deepspeed")
def deepspeeds_batch(fixed):
    size = fitting()[0] if fixed else 64
    with_deepspeed(deep(depth=24), rows(size * 1024).view(size, 1024, -1).bfloat16(), accumulation=64 // size)


@follows("batch:deepspeed")
def deepspeeds_batch_in_stage_3(fixed):
    size = fitting()[0] if fixed else 64
    with_deepspeed(deep(depth=24), rows(size * 1024).view(size, 1024, -1).bfloat16(), 4, 64 // size, stage=3)


@follows("buckets:deepspeed")
def deepspeeds_bucket(fixed):
    with_deepspeed(deep(2048, 4), rows(1, 2048), reduce_bucket_size=1 << 22 if fixed else 430_000_000)


@follows("less_state:deepspeed")
def deepspeeds_state(fixed):
    offload = {"offload_optimizer": {"device": "cpu"}} if fixed else {}
    with_deepspeed(deep(2048, 16), rows(1, 2048), **offload)


@follows("less_state:deepspeed")
def deepspeeds_state_in_stage_3(fixed):
    offload = {"offload_optimizer": {"device": "cpu"}} if fixed else {}
    with_deepspeed(deep(2048, 32), rows(1, 2048), ranks=2, stage=3, **offload)


@follows("less_state:deepspeed")
def deepspeeds_second_step_in_stage_3(fixed):
    allow_for_the_failed_engine()
    offload = {"offload_optimizer": {"device": "cpu"}} if fixed else {}
    with_deepspeed(deep(2048, 32), rows(3456, 2048).bfloat16(), ranks=4, stage=3, **offload)


def on_the_host(layers):
    """Each has 8 MiB of weights."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(layers)))
    return model.to_empty(device="cpu")


@follows("fewer_parameters:deepspeed")
def deepspeeds_stage(fixed):
    allow_for_the_failed_engine()
    zero = {"stage": 3 if fixed else 1, "stage3_prefetch_bucket_size": 0}  # or it gathers most layers ahead
    with_deepspeed(on_the_host(52), rows(1, 2048), ranks=6, **zero)


@follows("load_smaller:deepspeed")
def deepspeeds_flat_copy(fixed):
    allow_for_the_failed_engine()
    with_deepspeed(on_the_host(72), rows(1, 2048), ranks=16, stage=3 if fixed else 1)


# Diffusers


def unet(width):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(4, 4, 4, block_out_channels=[width] * 2, add_attention=False, **blocks)


def autoencoder(*widths):
    from diffusers import AutoencoderKL

    blocks = [["DownEncoderBlock2D"] * len(widths), ["UpDecoderBlock2D"] * len(widths)]
    return AutoencoderKL(3, 3, *blocks, widths, mid_block_add_attention=False).requires_grad_(False)


@follows("checkpoint:diffusers")
def unets_checkpointing(fixed):
    model = unet(64).cuda()
    if fixed:
        model.enable_gradient_checkpointing()
    model(torch.empty(8, 4, 96, 96, device="cuda"), 1).sample.sum().backward()


@follows("slicing")
def decoding_a_batch(fixed):
    model = autoencoder(64).cuda()
    if fixed:
        model.enable_slicing()
    model.decode(torch.empty(32, 4, 256, 256, device="cuda"))


@follows("slicing")
def decoding_a_large_image(fixed):
    model = autoencoder(32).cuda()
    model.tile_sample_min_size = model.tile_latent_min_size = 512
    if fixed:
        model.enable_tiling()
    model.decode(torch.empty(1, 4, 2048, 2048, device="cuda"))


@follows("idle:pipeline")
def whole_pipeline_on_the_card(fixed):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    denoiser = diffusers.UNet2DConditionModel(block_out_channels=[1280], layers_per_block=1, **blocks)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    pipeline = diffusers.StableDiffusionPipeline(
        vae=autoencoder(*[32] * 6), unet=denoiser, scheduler=diffusers.DDIMScheduler(), **absent
    )
    pipeline.enable_model_cpu_offload() if fixed else pipeline.to("cuda")
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    pipeline(prompt_embeds=torch.zeros(1, 8, 1280), height=512, width=768, **options)
