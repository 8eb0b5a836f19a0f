from typing import Any

from fastconv.core.specs.activation import Activation
from fastconv.cpu.matmul import Thin

class ThinMultiplier:
    name: str
    def __init__(self, thin: Thin, activation: Activation | None = None) -> None: ...
    def launch(self, *operands: Any) -> None: ...
