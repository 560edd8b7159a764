"""conftest.py installs the console handler for the test process."""

from support import run_program
from vlarmor.runtime.logging import get_logger, install_console_handler, is_main_process

logger = get_logger("vlarmor.test_logging")


def test_console_handler_prints_from_info_level_and_prefixes_warnings(capsys):
    logger.debug("first")
    logger.info("second")
    logger.warning("third")
    assert capsys.readouterr() == ("", "second\nWarning: third\n")


def test_console_handler_does_not_wrap_lines_or_interpret_markup(capsys):
    message = "[bold]name[/bold] :smile: 100% " + " ".join(["word"] * 100)
    logger.info(message)
    assert capsys.readouterr().err == message + "\n"


def test_install_console_handler_is_idempotent(capsys):
    install_console_handler()
    install_console_handler()
    logger.info("message")
    assert capsys.readouterr().err == "message\n"


def test_logger_escapes_control_characters_in_message_and_arguments(capsys):
    logger.info("\x1b[2J %s", "100%\u202e")
    assert capsys.readouterr().err == "\\x1b[2J 100%\\u202e\n"


def test_logger_emits_only_on_rank_zero(monkeypatch, capsys):
    for rank, expected in (("0", "Warning: message\n"), ("1", "")):
        monkeypatch.setenv("RANK", rank)
        logger.warning("message")
        assert is_main_process() == (rank == "0")
        assert capsys.readouterr().err == expected


def test_logger_prints_only_warnings_without_console_handler():
    script = (
        "from vlarmor.runtime.logging import get_logger\n"
        "logger = get_logger('vlarmor.example')\n"
        "logger.info('first')\n"
        "logger.warning('second')\n"
    )
    process = run_program("python", "-c", script)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "second\n")
