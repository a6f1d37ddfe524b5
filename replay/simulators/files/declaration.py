"""The files simulator, as the registry knows it."""

from afterrun.replay.simulators.built_in import BuiltIn
from afterrun.replay.simulators.files.learning import propose
from afterrun.replay.simulators.files.seed import merge_seeds
from afterrun.replay.simulators.files.settings import FileTool
from afterrun.replay.simulators.files.simulator import FileSimulator, only_reads

FILES = BuiltIn(FileTool, FileSimulator, propose, merge_seeds, only_reads, takes_uncalled=True)
