import pickle

from dyko.core.errors import InputError, render_parameters

MESSAGE = "Lower `max_tiles` or set `overwrite`. Run `dyko embed` with `max_tiles`, not overwrite."


def test_an_error_exposes_its_parameters_after_pickling():
    assert pickle.loads(pickle.dumps(InputError(MESSAGE))).parameters == ("max_tiles", "overwrite")
    assert InputError("No parameter is named.").parameters == ()


def test_only_backticked_known_parameters_are_rendered():
    assert render_parameters(MESSAGE, {"overwrite": "--overwrite", "dyko": "--dyko"}) == (
        "Lower `max_tiles` or set --overwrite. Run `dyko embed` with `max_tiles`, not overwrite."
    )
