"""The published methods that DyKo is compared with.

Shapes: X holds N tiles of dimension d, and there are C classes. Lin is a linear layer; LN is layer norm.
"""

from typing import Any

from dyko.methods.base import Method
from dyko.methods.baselines.attention_pooling import Abmil, Clam, Dsmil
from dyko.methods.baselines.mean_pooling import LinearProbe, SimpleShot
from dyko.methods.baselines.mico import Mico
from dyko.methods.baselines.rrtmil import RrtMil
from dyko.methods.baselines.text_attention import Focus, VilaMil
from dyko.methods.baselines.text_similarity import ConcepPath, MiZero, Top, Tqx
from dyko.methods.baselines.transmil import TransMil
from dyko.methods.baselines.wikg import Wikg

BASELINES: dict[str, type[Method[Any]]] = {
    "probe": LinearProbe,
    "simpleshot": SimpleShot,
    "abmil": Abmil,
    "clam": Clam,
    "transmil": TransMil,
    "dsmil": Dsmil,
    "rrtmil": RrtMil,
    "wikg": Wikg,
    "mico": Mico,
    "top": Top,
    "vila-mil": VilaMil,
    "focus": Focus,
    "conceppath": ConcepPath,
    "tqx": Tqx,
    "mi-zero": MiZero,
}
