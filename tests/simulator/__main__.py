"""Run a command on simulated cards: python -m tests.simulator 4x24GiB -- python app.py --gpus 0,1,2,3"""

import argparse
import os
import sys
import tempfile

from tests.simulator import Rig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cards", help="4x24GiB, or 24GiB,2x8GiB")
parser.add_argument("--free", help="what other programs leave free, card by card")
parser.add_argument("--capability", default="8.6", help="below 8.0 there is no native bfloat16")
parser.add_argument("--broken-peer", action="store_true", help="card-to-card copies deliver zeros")
parser.add_argument("--no-graphs", action="store_true", help="capturing a CUDA graph fails")
parser.add_argument("--triton", action="store_true", help="Triton kernels run, in its interpreter")
parser.add_argument("--dir", help="where rig.json and the reports go")
parser.add_argument("command", nargs="+")
options = parser.parse_args()
capability = [int(part) for part in options.capability.split(".")]
folder = options.dir or tempfile.mkdtemp()
rig = Rig(folder, options.cards, options.free, capability, options.broken_peer, not options.no_graphs, options.triton)
print(f"Reports go to {rig.folder}", file=sys.stderr)
os.execvpe(options.command[0], options.command, os.environ | rig.env)
