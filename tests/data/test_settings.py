import subprocess
import sys

import pytest

from vlarmor.data.settings import DataSettings
from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize("setting", [{"limit": 0}, {"encoding": "klingon"}, {"delimiter": "::"}, {"delimiter": '"'}])
def test_parse_reports_name_of_invalid_setting(setting):
    with pytest.raises(VlarmorError, match=f"data: {next(iter(setting))}: "):
        DataSettings.parse({"path": "c.csv", **setting}, "data")


def test_import_does_not_load_heavy_dependencies():
    code = "import sys, vlarmor.data.settings; assert not {'torch', 'PIL', 'numpy', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
