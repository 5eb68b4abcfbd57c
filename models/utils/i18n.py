from ..notes import Text as Text
from ..notes import missed_first

omissions_first = missed_first
