"""The settings of a hardening run that release 0.1.0 started or finished."""

from typing import Any

from .settings import HardenSettings

_ADDED_SETTINGS = {"text_lr_scale": 1.0, "typos": 0, "image_bank": 0}
"""The values with which training does what it did without these settings."""
_DEFAULTS = {"lr": 2e-5, "captions_per_image": 2}
_DEFAULTS_BY_METHOD = {
    "vlarmor": {"denoise": 6.0, "refresh_steps": 2, "adversarial_captions": 0.5, "refresh_captions": 0.05},
    "stored": {"denoise": 6.0},
}


def migrate_settings(settings: HardenSettings, stored: dict[str, Any] | None) -> tuple[HardenSettings, list[str]]:
    """Return `settings`, with the defaults of 0.1.0 if that wrote the `stored` settings, and the keys that it lacked.

    The command that started such a run then resumes or reuses it.
    """
    if stored is None or stored.keys() & _ADDED_SETTINGS.keys():
        return settings, []
    defaults = _ADDED_SETTINGS | _DEFAULTS | _DEFAULTS_BY_METHOD.get(settings.method, {})
    set_names = settings.model_dump(exclude_unset=True, exclude_none=True).keys()
    updates = {name: value for name, value in defaults.items() if name not in set_names}
    return settings.model_copy(update=updates), [name for name in _ADDED_SETTINGS if name in updates]
