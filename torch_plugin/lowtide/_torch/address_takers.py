"""What packages and modules do with a `data_ptr()`. Any other code may keep it, or know a tensor by it."""

# These take many at once, and those that did not fit on the card would stay in host memory for good.
# The first asks where a tensor is. The others tell tensors apart, and get a number that no move changes.
LOCATE = ["lowtide._collecting"]
COMPARE = [
    *("torch.serialization", "safetensors.torch", "huggingface_hub.serialization"),
    *("transformers.modeling_utils", "transformers.pytorch_utils"),
]
# These give it to a kernel on the current stream at once, check its alignment, or tell tied weights by it.
LAUNCH = [
    *("torch._dynamo", "torch._functorch._aot_autograd", "torch._higher_order_ops"),
    *("torch._vendor", "torch.nn", "torch.export"),
    *("torch.distributed.fsdp", "torch.distributed.utils", "torch.distributed.checkpoint"),
    *("triton", "bitsandbytes", "transformers.integrations", "transformers.trainer", "accelerate", "peft"),
]
# These launch on whichever stream they are given, so they are trusted only when one of the next calls them.
TAKE_A_STREAM = ["triton.backends", "triton.compiler", "torch.cuda._utils"]
GIVE_CURRENT_STREAM = ["triton.runtime", "torch._inductor", "torch._native"]
# Their `__torch_function__` passes another's call on.
FORWARD = ["torch._tensor", "torch.utils._device"]
BY_USE = [
    LOCATE,
    COMPARE,
    LAUNCH,
    TAKE_A_STREAM,
    GIVE_CURRENT_STREAM,
    FORWARD,
]  # as in bindings/addresses.cpp

# Functions of `torch._C` that use the addresses of their arguments outside any operator.
BARE_FUNCTIONS = ("_nccl_", "_broadcast", "_gds_", "_cuda_jiterator_")
