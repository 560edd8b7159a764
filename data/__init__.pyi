from .in_memory import pairs_of as pairs_of
from .leakage import refuse_overlap as refuse_overlap
from .loading import load_pairs as load_pairs
from .loading import read_pairs as read_pairs
from .pairs import Pairs as Pairs
from .settings import DataSettings as DataSettings
from .shards.reader import ShardSet as ShardSet
from .shards.sample import Sample as Sample
