"""The shard format: samples, the manifest, the writer and the readers."""
