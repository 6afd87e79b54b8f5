"""The networks of `zoo.py` in PyTorch, with the same numbers of parameters."""

import torch

from models import torch_networks, torch_transformers, zoo

MODELS = {
    "resnet50": torch_networks.resnet50,
    "mobilenet_v2": torch_networks.mobilenet_v2,
    "efficientnet_b0": torch_networks.efficientnet_b0,
    "convnext_tiny": torch_transformers.convnext_tiny,
    "vit_small": torch_transformers.ViTSmall,
    "diffusion_unet": torch_transformers.diffusion_unet,
    "conformer": lambda: torch_transformers.conformer(256),
    "gpt": lambda: torch_transformers.transformer(6, 6, 384, causal=True),
}


def _as_cuda_graph(run):
    """A function that launches all the kernels of `run` at once, and returns its result."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # A recording may not compile or tune.
        for _ in range(2):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()

    def replay():
        graph.replay()
        return result

    replay.recorded = run  # The graph reads the arrays that this holds.
    return replay


def gradient_step(name, batch, dtype=torch.float32, *, compiled=False, graphed=False, device="cpu"):
    """A function that does what `zoo.gradient_step`'s does, channels-last and under autocast.

    It returns the loss, without waiting for a GPU.
    """
    torch.manual_seed(0)
    model = MODELS[name]().to(device).train()
    x = torch.from_numpy(zoo.NETWORKS[name].inputs(batch)).to(device)
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.permute(0, 3, 1, 2)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def differentiate():
        model.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            y = forward(x)
        loss = (y.float() - 1).square().mean()
        loss.backward()
        return loss.detach()

    return _as_cuda_graph(differentiate) if graphed else differentiate


def inference(name, batch=1):
    """The network in evaluation mode, and its input, with channels first."""
    torch.manual_seed(0)
    x = torch.from_numpy(zoo.NETWORKS[name].inputs(batch))
    return MODELS[name]().eval(), x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x
