from .comparison import comparison_text as comparison_text
from .comparison import differences as differences
from .comparison import write_comparison as write_comparison
from .safety import write_report as write_report
