from .checks import check_workers as check_workers
from .connection import connect as connect
from .signals import Interrupted as Interrupted
from .signals import stop_on_signals as stop_on_signals
from .submission import submit as submit
