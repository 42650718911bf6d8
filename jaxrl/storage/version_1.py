"""Reading format version 1, in which each item is an Orbax checkpoint with percent-encoded names."""

from pathlib import Path
from urllib.parse import unquote

import numpy as np

from jaxrl.storage.state_dict import StateDict


def read_item(folder: Path) -> StateDict:
    import orbax.checkpoint as ocp  # slow to import, and only these runs need it
    from etils import epath

    path, handler = epath.Path(folder.resolve()), ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    as_numpy = dict.fromkeys(handler.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray))
    stored = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return {unquote(name): array for name, array in stored.items()}
