"""Switches the simulated cards on, in any process that has SIMULATED_CARDS set, once it has imported torch."""

import importlib.util
import os
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_then_install(module):
            run(module)
            import virtual_cuda

            virtual_cuda.install(os.environ["SIMULATED_CARDS"])

        spec.loader.exec_module = run_then_install
        return spec


if os.environ.get("SIMULATED_CARDS"):
    sys.meta_path.insert(0, AfterTorch())
