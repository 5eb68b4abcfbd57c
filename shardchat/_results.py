from .models.results import Record as Fields  # noqa: F401
from .models.results import Run  # noqa: F401
