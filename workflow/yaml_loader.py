"""YAML with bounded size, depth and alias expansion."""

from typing import IO, Any

import yaml

MAX_DEPTH = 32
MAX_NODES = 100_000
"""An alias counts as all the nodes that it expands to."""
MAX_SCALAR_LENGTH = 10_000
_TIMESTAMP_TAG = "tag:yaml.org,2002:timestamp"


def _make_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _BoundedLoader(yaml.SafeLoader):
    def __init__(self, stream: str | IO[bytes]) -> None:
        super().__init__(stream)
        self._depth = self._node_count = 0
        self._anchored_sizes: dict[str, tuple[int, int]] = {}
        """For each complete anchor, its node count and its height."""
        self._max_depth_reached = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits on depth, node count and scalar length, and reject recursive aliases."""
        event: Any = self.peek_event()
        previous_node_count, previous_max_depth = self._node_count, self._max_depth_reached
        is_alias = type(event) is yaml.AliasEvent
        if is_alias and event.anchor in self.anchors and event.anchor not in self._anchored_sizes:
            raise _make_error(f"the alias *{event.anchor} is inside its own anchor", event.start_mark)
        node_count, height = self._anchored_sizes.get(str(event.anchor), (1, 1)) if is_alias else (1, 1)
        self._node_count, self._max_depth_reached = self._node_count + node_count, self._depth + height
        if self._max_depth_reached > MAX_DEPTH:
            raise _make_error(f"values are nested more than {MAX_DEPTH} levels deep", event.start_mark)
        if self._node_count > MAX_NODES:
            raise _make_error(f"there are more than {MAX_NODES:,} values, with aliases expanded", event.start_mark)
        if len(getattr(event, "value", "")) > MAX_SCALAR_LENGTH:
            raise _make_error(f"a value is longer than {MAX_SCALAR_LENGTH:,} characters", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._anchored_sizes[event.anchor] = (
                self._node_count - previous_node_count,
                self._max_depth_reached - self._depth,
            )
        self._max_depth_reached = max(self._max_depth_reached, previous_max_depth)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Convert errors of the scalar constructors to YAML errors that have a line number."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError) as error:  # For example, from `!!int x`.
            raise _make_error(f"not a valid {node.tag.rpartition(':')[2]}: {error}", node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys. PyYAML would silently discard all values but the last."""
        keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise _make_error(f"duplicate key {key.value!r}", key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)


# No setting is a date, and `output: 2027-01-08` names a directory.
_BoundedLoader.add_constructor(_TIMESTAMP_TAG, _BoundedLoader.construct_yaml_str)


def load_yaml(source: str | IO[bytes]) -> Any:
    """Parse the document `source`. Raises yaml.YAMLError, with line and column, if it is invalid or over a limit."""
    return yaml.load(source, _BoundedLoader)
