# SHIM
from distlbp.stages.calibrate import CALIBRATION_ONE_IN as CALIBRATION_ONE_IN
from distlbp.stages.calibrate import FEWEST_SUBJECTS as FEWEST_SUBJECTS
from distlbp.stages.calibrate import held_out as held_out
from distlbp.stages.calibrate import is_unseen as is_unseen
from distlbp.stages.calibrate import mated_subjects as mated_subjects
from distlbp.stages.calibrate import spread_sample as spread_sample
