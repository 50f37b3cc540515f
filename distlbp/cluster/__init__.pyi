from .connection import check_choice as check_choice
from .connection import check_workers as check_workers
from .connection import connect as connect
from .connection import plan_local_workers as plan_local_workers
from .job_scripts import check_worker_jobs as check_worker_jobs
from .job_scripts import submit as submit
from .signals import Interrupted as Interrupted
from .signals import stop_on_signals as stop_on_signals
