import inspect

import restpoint
from restpoint.integrations._options import RUN_KEYWORDS


def test_a_framework_takes_every_option_of_a_run_but_its_progress_bar():
    assert {"location", "state", "progress", *RUN_KEYWORDS} == set(inspect.signature(restpoint.Run).parameters)
