"""The plug-in for vLLM, which finds `register` through an entry point. See docs/vllm.md.

- `loader`: the load format.
- `worker`: what the load format changes in vLLM's worker.
- `sleep`: the sleep back end, and the regions that it moves.
- `weights`: storing a model's processed weights, and building a model around them.
- `keys`: the name and the version of the stored weights.
"""

import logging

RELEASE = "0.36"  # The plug-in calls functions that vLLM changes from one release to the next.

logger = logging.getLogger("vllm.memlease")  # vLLM prints the loggers under its own.


def register() -> None:
    """Register two names. Every vLLM process calls this, whether it uses memlease or not."""
    import vllm

    if vllm.__version__.split(".")[:2] != RELEASE.split("."):
        logger.warning(
            "memlease supports vLLM %s, not %s, so it adds no load format or sleep back end",
            RELEASE,
            vllm.__version__,
        )
        return

    from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
    from vllm.model_executor.model_loader import register_model_loader

    from memlease._vllm.loader import Loader

    register_model_loader("memlease")(Loader)
    SleepModeBackendFactory.register_backend("memlease", f"{__name__}.sleep", "SleepBackend")
