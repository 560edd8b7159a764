from .hardening import harden_model as harden_model
from .settings import HardenSettings as HardenSettings
