"""How do the processes start?"""

from lite.launch.in_place import Launcher
from lite.launch.multiprocess import ForkLauncher, SpawnLauncher
from lite.launch.script import ScriptLauncher, is_interactive

__all__ = ["ForkLauncher", "Launcher", "ScriptLauncher", "SpawnLauncher", "is_interactive"]
