from pytest_moeperf.builds.prepare import ready_made


def test_a_folder_comes_before_a_program_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sh").mkdir()
    assert ready_made("sh").folder == (tmp_path / "sh").resolve()
