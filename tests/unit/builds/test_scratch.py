"""Temporary folders for builds."""

from pytest_moeperf.builds.scratch import clear_abandoned, scratch_folder


def test_the_folder_of_a_running_command_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as folder:
        clear_abandoned()
        assert folder.is_dir()
    assert not folder.exists()
