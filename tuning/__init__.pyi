from .hypermodel import CropHyperModel as CropHyperModel
from .ranges import Between as Between
from .ranges import Choices as Choices
from .results import SearchResult as SearchResult
from .search import tune as tune
from .spaces import search_space as search_space
