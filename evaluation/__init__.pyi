from .aggregation import aggregate_trials as aggregate_trials
from .reporting.report import print_table as print_table
from .reporting.report import write_report as write_report
from .results import Results as Results
from .scoring import RetrievalEvaluator as RetrievalEvaluator
