"""ShardChat: flags -> Settings -> serve | ask | scan | search | watch | batch | plan | doctor."""

import atexit
import gc
import importlib
import os
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - the imports below would end in a traceback
    found = sys.version.split()[0]
    print(f"shardchat: Python 3.11 or newer is needed, and this is {found}. `make run` finds one.", file=sys.stderr)
    sys.exit(2)

# Installed, this file and its packages lie inside `shardchat/`, clear of anyone else's `models`.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from cli import flags
from models.errors import UserError, printable, without_secrets
from models.process import QUIET_LIBRARIES, lasting_imports
from models.settings import Serving, Settings
from models.utils import scratch

MODULES = {"users": "accounts", "keys": "accounts", "usage": "accounts"}  # any other command's has its own name


def main(words: list[str] | None = None) -> int:
    if words is None:
        flags.hide_secrets()  # first, since it finds the command line by the environment as that was at the start
        atexit.register(gc.freeze)  # which spares the exit a last collection
    os.environ.update(QUIET_LIBRARIES | dict(os.environ))
    try:
        arguments = flags.parse(sys.argv[1:] if words is None else words)
        settings = Settings.parse(flags.given(arguments, Settings))
        verbose = flags.given(arguments, Serving).get("verbose", False)
        arguments.verbose = Serving.parse({"verbose": verbose}).verbose
        settings.check_one_machine(planning=arguments.command == "plan")
        scratch.sweep()
        with lasting_imports():
            command = importlib.import_module("cli." + MODULES.get(arguments.command, arguments.command))
        return int(command.run(arguments, settings))
    except UserError as error:
        print(f"shardchat: {printable(without_secrets(str(error)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
