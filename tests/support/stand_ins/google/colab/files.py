import os

from google.colab import note


def download(filename):
    note("download", os.path.basename(filename), os.path.getsize(filename))
