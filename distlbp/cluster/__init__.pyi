from .connection import check_choice as check_choice
from .connection import check_workers as check_workers
from .connection import connect as connect
from .job_scripts import submit as submit
from .signals import Interrupted as Interrupted
from .signals import stop_on_signals as stop_on_signals
