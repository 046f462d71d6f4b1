from .grid import Grid as Grid
from .selection import SceneSelection as SceneSelection
from .stack import SceneStack as SceneStack
from .stack import open_scenes as open_scenes
from .stack import summarise_scenes as summarise_scenes
