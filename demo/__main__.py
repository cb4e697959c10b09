import sys
from pathlib import Path

from demo.assemble import assemble
from stages.lib.declare.errors import UserError

try:
    assemble(Path("data"))
except UserError as error:
    sys.exit(f"error: {error}")
