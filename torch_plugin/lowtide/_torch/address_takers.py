"""What packages and modules do with a `data_ptr()`. Any other code may keep it."""

# These take many at once, and those that did not fit on the card would stay in host memory for good.
COMPARE = ["torch.serialization", "lowtide._collecting"]
# These give it to a kernel at once, or tell tied weights by it.
LAUNCH = [
    *("torch", "triton", "bitsandbytes"),
    *("transformers", "diffusers", "accelerate", "peft", "safetensors", "huggingface_hub"),
]
# These hand it to their caller, or register it with a network card.
KEEP = ["torch.storage", "torch.utils._pytree", "torch.utils._cxx_pytree", "torch.distributed._transport"]
