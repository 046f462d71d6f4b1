from .bavarian_crops import prepare_bavarian_crops as prepare_bavarian_crops
from .demo.pipeline import run_demo as run_demo
from .demo.simulation import simulate_season as simulate_season
from .ijgi18 import prepare_ijgi18 as prepare_ijgi18
from .scenes.builder import prepare_scenes as prepare_scenes
from .table import prepare_table as prepare_table
