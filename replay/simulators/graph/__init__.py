"""The built-in simulator of graphs: nodes with fields and facts, and the edges between them."""

from afterrun.model.naming import suggests_definite_action
from afterrun.replay.simulators.built_in import BuiltIn
from afterrun.replay.simulators.graph.knowledge import merge_seeds
from afterrun.replay.simulators.graph.learning.learn import propose
from afterrun.replay.simulators.graph.settings import READS, GraphTool
from afterrun.replay.simulators.graph.simulator import GraphSimulator

GRAPH = BuiltIn(
    GraphTool,
    GraphSimulator,
    propose,
    merge_seeds,
    only_reads=lambda tool, call: (
        tool.does in READS and tool.does != "read_other" and not suggests_definite_action(call.name)
    ),
    takes_uncalled=True,
)
