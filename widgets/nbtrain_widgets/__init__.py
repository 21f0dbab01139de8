"""Forms and dashboards for nbtrain, on ipywidgets 7 and 8."""

from nbtrain_widgets.dashboard import Dashboard
from nbtrain_widgets.job_form.form import JobForm
from nbtrain_widgets.panels import CheckpointPanel, DownloadPanel, PushPanel, SamplePanel

__all__ = ["CheckpointPanel", "Dashboard", "DownloadPanel", "JobForm", "PushPanel", "SamplePanel"]
