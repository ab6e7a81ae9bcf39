"""The words that loggers use for levels, and the name that each has in the table."""

from collections.abc import Mapping

ERROR_LEVELS = ("ERROR", "FATAL", "CRITICAL", "SEVERE")


def by_word(**words: str) -> dict[str, str]:
    """Map each word to its level: `by_word(ERROR="E ERR")` is `{"E": "ERROR", "ERR": "ERROR"}`."""
    return {word: level for level, more in words.items() for word in more.split()}


# These words are taken for a level in any of a line's first fields.
LEVELS = by_word(
    ERROR="ERROR ERR ERRO EROR",
    FATAL="FATAL FTL FATA PANIC DPANIC EMERG EMERGENCY",
    CRITICAL="CRITICAL CRIT",
    SEVERE="SEVERE",
    WARN="WARN WARNING WRN",
    INFO="INFO INFORMATION INF NOTICE CONFIG",
    DEBUG="DEBUG DBG FINE",
    TRACE="TRACE VERBOSE VRB FINER FINEST",
)
# java.util.logging writes its levels in the machine's language.
JAVA_LEVELS = by_word(
    SEVERE="GRAVE SCHWERWIEGEND ALLVARLIG 重大 심각 严重 嚴重",
    WARN="WARNUNG ADVERTENCIA AVERTISSEMENT AVVERTENZA ADVERTÊNCIA VARNING 警告 경고",
    INFO="INFOS INFORMACIÓN INFORMAZIONI INFORMAÇÕES 情報 정보 信息 資訊",
)
# These words are taken for a level only in a field that is known to hold one.
FIELD_LEVELS = {
    **LEVELS,
    **JAVA_LEVELS,
    **by_word(
        ERROR="E FAIL",
        FATAL="F ALERT",
        WARN="W",
        INFO="I NOTE SYSTEM SUCCESS DEFAULT HTTP",
        DEBUG="D DBUG",
        TRACE="TRCE SILLY",
    ),
    # pino and Bunyan
    **by_word(TRACE="10", DEBUG="20", INFO="30", WARN="40", ERROR="50", FATAL="60"),
}
SYSLOG_LEVELS = by_word(FATAL="0 1", CRITICAL="2", ERROR="3", WARN="4", INFO="5 6", DEBUG="7")


def level_of(word: str, *tables: Mapping[str, str]) -> str | None:
    """Return the level that a word stands for, or None. `tables` come before the built-in words."""
    # Go's slog writes a level between two of its own as ERROR+4.
    name = word.partition("+")[0].strip().upper()
    for table in tables:
        if name in table:
            return table[name]
    # Apache, PostgreSQL and OpenTelemetry number the steps within a level, as in DEBUG2.
    return FIELD_LEVELS.get(name) or LEVELS.get(name[:-1] if name[-1:].isdigit() else "")
