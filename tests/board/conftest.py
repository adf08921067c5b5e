"""One board serves all tests, in the order in which they are written."""

import contextlib

import pytest
from board import Board
from image import make_image, make_site
from support import wait_for
from upstream import Upstream

from tests.rig.paths import ROOT


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    print(f"\nThe console's and the peers' logs are in {folder}.")
    with contextlib.chdir(folder):
        yield folder
    (folder / "board.img").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def upstream(folder):
    with contextlib.ExitStack() as cleanup:
        yield Upstream(cleanup)


@pytest.fixture(scope="session")
def site(folder, upstream):
    return make_site(folder / "the site's files", certificates=folder)


@pytest.fixture(scope="session")
def flash():
    """The command that puts the gateway into the image."""
    return [ROOT / "cross/flash"]


@pytest.fixture(scope="session")
def board(request, folder, site, flash, upstream):
    make_image(folder, site, flash)
    board = Board(folder)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(board.cut_power)
        board.power_on()
        board.run("systemctl is-system-running --wait", status=None)
        assert board.unit("ActiveState") == "active", board.log()
        wait_for("the first reading", lambda: upstream.readings)
        yield board
        if request.session.testsfailed:
            print(board.log("--lines 60"))
