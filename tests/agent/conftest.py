import shutil

import pytest

from tests.support.agent import Rig


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    with rig.children:
        yield rig
        await rig.stop()
    for folder in tmp_path.glob("mps-*"):
        shutil.rmtree(folder)  # the stand-in daemon then exits
