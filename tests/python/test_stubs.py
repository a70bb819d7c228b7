import ast
import re
from pathlib import Path

import packmul
from packmul import _core


def test_the_stubs_have_the_extension_s_names_and_arguments():
    stubs = ast.parse(Path(packmul.__file__).with_name("_core.pyi").read_text()).body
    described = {node.name for node in stubs if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
    assert described == {name for name, value in vars(_core).items() if callable(value)}
    for node in stubs:
        if isinstance(node, ast.FunctionDef):
            signature = getattr(_core, node.name).__nb_signature__[0][0]
            assert re.findall(r"(\w+): ", signature) == [each.arg for each in node.args.args]
