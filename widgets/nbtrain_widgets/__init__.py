"""Forms and dashboards for nbtrain, on ipywidgets 7 and 8."""

from nbtrain_widgets.dashboard import Dashboard
from nbtrain_widgets.job_form.form import JobForm
from nbtrain_widgets.panels.checkpoints import CheckpointPanel
from nbtrain_widgets.panels.civitai import CivitaiPanel
from nbtrain_widgets.panels.download import DownloadPanel
from nbtrain_widgets.panels.push import PushPanel
from nbtrain_widgets.panels.sample import SamplePanel
from nbtrain_widgets.panels.storage import StoragePanel

__all__ = [
    "CheckpointPanel",
    "CivitaiPanel",
    "Dashboard",
    "DownloadPanel",
    "JobForm",
    "PushPanel",
    "SamplePanel",
    "StoragePanel",
]
