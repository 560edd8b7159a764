from .attack import Attack as Attack
from .generation import write_shards as write_shards
from .settings import AttackSettings as AttackSettings
