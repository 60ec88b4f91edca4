from .engine import Engine as Engine
from .interventions import (
    Add as Add,
    Applied as Applied,
    Erase as Erase,
    Intervention as Intervention,
    Replace as Replace,
    Skip as Skip,
)
from .loading import load_model as load_model
from .reference import plain_residuals as plain_residuals
from .sequence import Sequence as Sequence
from .settings import EngineOptions as EngineOptions, default_layers as default_layers
