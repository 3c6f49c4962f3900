"""`dyko encoders`: the named encoders, their terms and whether they are downloaded."""

import pandas as pd

from dyko.encoders.catalog import BUILTIN_ENCODERS
from dyko.encoders.downloads import get_download_state


def list_encoders() -> pd.DataFrame:
    """List the built-in encoders, without network access.

    Returns:
        One row per encoder, with the columns name, hub_id, tile_px, tile_um, text ("aligned", "unaligned"
        or "none"), access ("open" or "gated"), license and downloaded ("yes", "partly" or "no").
    """
    return pd.DataFrame(
        {
            "name": spec.name,
            "hub_id": spec.source,
            "tile_px": spec.tile_px,
            "tile_um": spec.tile_um,
            "text": spec.text_alignment or "none",
            "access": "gated" if spec.gated else "open",
            "license": spec.license,
            "downloaded": get_download_state(spec),
        }
        for spec in BUILTIN_ENCODERS.values()
    )
