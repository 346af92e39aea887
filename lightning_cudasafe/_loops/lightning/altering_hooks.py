"""Which of the user's callbacks, plugins and strategies may alter a batch or the gradients.

If such a hook does not run in a replay, the replay may fail on samples that were harmless in the run.
"""

from collections.abc import Iterator

from ..._util.bugs import PACKAGE

_LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric", PACKAGE)
_STEMS = ("train", "validation", "test", "predict")
_BATCH = ("convert_input", "batch_to_device", "training_step", "validation_step", "test_step", "predict_step")
_GRADIENTS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "pre_backward",
    "backward",
    "post_backward",
    "optimizer_step",
    "clip_gradients",
    "_after_closure",
)


def is_users_hook(owner: object, name: str) -> bool:
    hook = getattr(owner, name, None)
    return callable(hook) and str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIGHTNING


def altering_hooks_of(owner: object) -> Iterator[tuple[str, str]]:
    """Yield each such hook of the owner as "Class.method", with what it may change: "batch" or "gradients"."""
    starts = [f"on_{stem}_batch_start" for stem in _STEMS]
    for kind, names in (("batch", [*starts, *_BATCH]), ("gradients", _GRADIENTS)):
        for name in names:
            if is_users_hook(owner, name):
                yield f"{type(owner).__name__}.{name}", kind
