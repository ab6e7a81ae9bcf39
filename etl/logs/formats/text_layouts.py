"""The layouts of text logs, with an entry and a sample for each.

Each sample is an error with the message `Boom`, or has one on its last line. The tests parse them
all. The patterns take linear time, because their repeats are bounded or possessive.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from etl.logs.formats.levels import JAVA_LEVELS, LEVELS, by_word
from etl.logs.formats.times import CLOCK, MONTH


@dataclass(frozen=True)
class Layout:
    name: str
    sample: str
    # Matches up to the message. Its groups are fields of a `Header`.
    pattern: str
    # The words that only this layout uses for levels. "" gives the level of lines with no word.
    levels: Mapping[str, str] = field(default_factory=dict)
    # For the prefilter: an RE2 pattern that finds its errors, if they have no word such as ERROR.
    hint: str = ""

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


_DAY = r"\d{4}-\d\d-\d\d"
_OFFSET = r"(?:Z|[+-]\d\d:?\d\d)?"
_BRACKETS = r"\[(?:[^\[\]]++|\[[^\[\]]*+\])*+\]"
_NAME = r"[\w.$<>/-]++(?::[\w.]++)*+"
_LEVEL = "|".join(LEVELS)
_PHP_LEVELS = {
    **dict.fromkeys(["FATAL ERROR", "PARSE ERROR"], "FATAL"),
    **dict.fromkeys(["RECOVERABLE FATAL ERROR", "CATCHABLE FATAL ERROR", "UNKNOWN ERROR"], "ERROR"),
    **dict.fromkeys(["DEPRECATED", "STRICT STANDARDS"], "INFO"),
}
POSTGRES_LEVELS = by_word(
    ERROR="FEHLER ERREUR ERRORE FEL ОШИБКА ПОМИЛКА 错误 錯誤 오류",
    FATAL="PANIK PANICO FATALE FATALT ВАЖНО ПАНИКА ФАТАЛЬНО ПАНІКА 致命错误 致命錯誤 灾难性错误 "
    "嚴重錯誤 치명적오류 손상",
    # All but the first say more about the event before, and may quote anything.
    INFO="LOG DETAIL HINT QUERY CONTEXT LOCATION STATEMENT BACKTRACE",
)

# Layouts whose fields are at fixed positions.
FIXED = [
    Layout(
        "Marked",
        "[[]] 01 Mar 2026/10:00:05,000 ERROR SessionId : c2Vz= [shop] a.B - Error : Boom",
        rf"\[\[\]\] (?P<time>\d\d? \w{{3}} \d{{4}}/{CLOCK}) ++(?P<level>\w++) ++"
        r"(?:SessionId : (?:(?P<session_id>[^\s\[]++))? *+)?\[(?P<app>[^\]]*+)\] ++\S++ - "
        r"(?:service Exception (?P<module>[\w.-]++) : |Error : )?",
    ),
    Layout(
        "Apache",
        "[Sun Mar 01 10:00:05.000001 2026] [proxy:error] [pid 12] [client 192.0.2.1:80] Boom",
        rf"\[\w{{3}} (?P<time>{MONTH} [ \d]\d {CLOCK} \d{{4}})\] "
        r"\[(?:(?P<module>[\w-]*+):)?(?P<level>\w++)\](?: \[(?:pid|client|remote) [^\]]*+\])*+",
    ),
    Layout(
        "nginx",
        "2026/03/01 10:00:05 [error] 12#12: *7 Boom",
        rf"(?P<time>\d{{4}}/\d\d/\d\d {CLOCK}) \[(?P<level>\w++)\] \d++#\d++: (?:\*\d++ )?",
    ),
    Layout(
        "PostgreSQL",
        "2026-03-01 10:00:05.000 UTC [35] ann@shop ERROR:  Boom",
        rf"(?P<time>{_DAY} {CLOCK} (?:UTC|[A-Z]{{2,4}}T|MSK|WIB|[+-]\d\d(?:\d\d)?))(?=[ :])"
        rf"(?! (?:{_LEVEL})\b[^:]).{{0,200}}?[ :\]](?P<level>[^\W\d]++\d?):  ",
        POSTGRES_LEVELS,
    ),
    Layout(
        "MySQL, MariaDB",
        "2026-03-01T10:00:05.000001Z 0 [ERROR] [MY-010119] [Server] Boom",
        rf"(?P<time>{_DAY}[T ]{CLOCK}{_OFFSET}) \d++ \[(?P<level>[A-Za-z]{{4,7}})\] "
        r"(?:\[MY-\d++\] \[(?P<module>\w++)\])?",
    ),
    Layout(
        "MongoDB before 4.4",
        "2026-03-01T10:00:05.000+0000 E  NETWORK  [conn1] Boom",
        rf"(?P<time>{_DAY}T{CLOCK}{_OFFSET}) (?P<level>[FEWID])\d? ++(?P<module>[A-Z_-]++) ++"
        r"\[[^\]]*+\]",
        hint=r"[\dZ] [EF] +[A-Z_-]+ +\[",
    ),
    Layout(
        "klog, glog",
        "E0301 10:00:05.000001       1 sync.go:44] Boom",
        rf"(?P<level>[IWEF])(?P<time>\d{{4}}(?:\d{{4}})? {CLOCK}) ++\w++ "
        r"(?P<module>[^\s:]++):\d++\]",
        hint=r"[EF]\d{4,8} \d\d:",
    ),
    Layout(
        "Ruby, Rails",
        "E, [2026-03-01T10:00:05.000001 #12] ERROR -- : [0a1b2c3d4e5f40008000a1b2c3d4e5f6] Boom",
        rf"[DIWEFA], \[(?P<time>{_DAY}T{CLOCK}) ?#\d++\] ++(?P<level>\w++) -- "
        r"(?P<module>[^\s:]++)?:(?: \[[\da-f-]{32,36}\])?",
        by_word(INFO="ANY"),
    ),
    Layout(
        "Rails with no formatter",
        'Started GET "/" for 192.0.2.1 at 2026-03-01 10:00:05 +0000\nKeyError (Boom):',
        rf'(?:\[[^\]]*+\] )*+Started [A-Z]++ "[^"]*+" for \S++ at (?P<time>{_DAY} {CLOCK} \S++)',
        {"": "INFO"},
    ),
    Layout(
        "PHP",
        "[01-Mar-2026 10:00:05 UTC] PHP Fatal error:  Boom",
        rf"(?:\[(?P<time>\d\d-{MONTH}-\d{{4}} {CLOCK}(?: [\w/+-]++)?)\] )?"
        r"PHP (?P<level>[\w ]++):  ",
        _PHP_LEVELS,
    ),
    Layout(
        "Monolog: Laravel, Symfony",
        "[2026-03-01 10:00:05] production.ERROR: Boom [] []",
        rf"\[(?P<time>{_DAY}[T ]{CLOCK}{_OFFSET})\] "
        r"(?P<module>[\w.-]{1,80})\.(?P<level>[A-Z]++): "
        r'(?=(?P<message>.*?)(?: \{(?:"\w++":[^,]{0,80},){0,9}"exception":"\[object\] \('
        r"(?P<exception>[\w\\]++)|(?: \[\]){0,2} {0,3}$))",
    ),
    Layout(
        "Celery",
        "[2026-03-01 10:00:05,000: ERROR/ForkPoolWorker-1] Boom",
        rf"\[(?P<time>{_DAY} {CLOCK}): (?P<level>\w++)/[^\]]*+\]",
    ),
    Layout(
        ".NET console",
        "2026-03-01 10:00:05 fail: Shop.Pay[0]\n      Boom",
        r"(?:\[?(?:(?P<time>\d\S{7,9}[T ][\d:.,]++(?:Z| ?[+-][\d:]++)?)|[\d:.]{8,16})\]? ?)?"
        r"(?P<level>trce|dbug|info|warn|fail|crit): (?P<module>[^\s\[]++)\[-?\d++\]",
    ),
    Layout(
        "Tomcat 8 and later",
        "01-Mar-2026 10:00:05.000 SEVERE [main] a.B.start Boom",
        rf"(?P<time>\d\d-{MONTH}-\d{{4}} {CLOCK}) (?P<level>\w++) {_BRACKETS} "
        r"(?P<module>\w++(?:\.[\w$<>]++)++)(?: |$)",
    ),
    Layout(
        "Tomcat 7, java.util.logging",
        "Mar 01, 2026 10:00:05 AM a.B start\nSEVERE: Boom",
        rf"(?P<time>{MONTH}\.? \d\d?, \d{{4}} {CLOCK}) "
        r"(?P<module>[\w$]++(?:\.[\w$]++)++)(?: \S++)? *+$",
    ),
    Layout(
        "Redis, which has no level for errors",
        "1:M 01 Mar 2026 10:00:05.000 * Ready\nERROR:root:Boom",
        rf"\d++:[XCSM] (?P<time>\d\d {MONTH} \d{{4}} {CLOCK}) (?P<level>[.*#-]) ",
        by_word(DEBUG=". -", INFO="*", WARN="#"),
    ),
    Layout(
        "Access logs of Apache and nginx, which have no levels",
        '192.0.2.1 - - [01/Mar/2026:10:00:05 +0000] "GET /error HTTP/1.1" 200 5\nERROR:root:Boom',
        rf'(?:\S++ ){{3,4}}\[(?P<time>\d\d/{MONTH}/\d{{4}}:{CLOCK} [+-]\d{{4}})\] "',
        {"": "INFO"},
    ),
]

# Layouts of the common form: a time, a few short fields and a level. Each pattern is for what
# follows the level, and the first that matches is used.
COMMON = [
    Layout(
        "Spring Boot 2 and 3",
        "2026-03-01T10:00:05.000Z ERROR 1 --- [shop] [main] a.B : Boom",
        rf" ++\d*+ ?--- (?:\[(?P<app>[^\]]*+)\] (?=\[))?(?:{_BRACKETS} ?)++(?P<module>\S++) *+:",
    ),
    Layout(
        "Elasticsearch",
        "[2026-03-01T10:00:05,000][ERROR][a.B] [node1] Boom",
        r" *+\]\[(?P<module>[^\] ]++) *+\] (?:\[[^\]]*+\])?",
    ),
    Layout(
        "ZooKeeper",
        "2026-03-01 10:00:05,000 - ERROR [Peer[myid=1]:Learner@562] - Boom",
        rf" ++\[(?=[^ ]*?(?P<module>[\w$]{{1,100}})@\d++\] -)(?:[^\[\]]++|{_BRACKETS})*+\] -",
    ),
    Layout(
        "Python logging, Loguru",
        "2026-03-01 10:00:05,000 - ERROR - shop.views - Boom",
        r" *+[-|] (?P<module>[\w.:<>]++) [-|] ",
    ),
    Layout(
        "log4j, logback, Hadoop, Spark",
        "2026-03-01 10:00:05,000 ERROR [main] a.B: Boom",
        rf"\]? ++(?:{_BRACKETS} ++)*+(?P<module>{_NAME})(?::| ++(?:--?|:))(?= |$)",
    ),
    Layout(
        "A thread and a class",
        "2026-03-01 10:00:05 SEVERE [main] a.B.start Boom",
        rf" ++{_BRACKETS} (?P<module>\w++(?:\.[\w$<>]++)++) ",
    ),
    Layout("NLog", "2026-03-01 10:00:05.0000|ERROR|Shop.Pay|Boom", r"\|(?P<module>[\w.]++)\|"),
    Layout(
        "zap's console",
        "2026-03-01T10:00:05.000Z\terror\tshop/pay.go:12\tBoom",
        r"\t(?:[\w.-]++\t)?(?P<module>[^\s:]++):\d++\t",
    ),
    Layout(
        "Any other, such as Serilog's and Gunicorn's",
        "[2026-03-01 10:00:05 +0000] [12] [ERROR] Boom",
        rf" *+[\]\x22]?(?: *+{_BRACKETS}(?= ))?[ :|-]*+",
    ),
]

# Layouts with no date. Their lines have the time of their envelope, or of the dated line before.
UNDATED = [
    Layout(
        "Python's default", "ERROR:shop.views:Boom", rf"(?P<level>{_LEVEL}):(?P<module>[\w.]++):"
    ),
    Layout("Uvicorn", "ERROR:    Boom", rf"(?P<level>{_LEVEL}):  "),
    Layout(
        "java.util.logging's second line",
        "SEVERE: Boom",
        rf"(?P<level>CRITICAL|SEVERE|WARNING|INFO|{'|'.join(JAVA_LEVELS)}) ?: ",
    ),
]

# These count only inside an envelope. Elsewhere they may be quoted in another event's message.
ENVELOPED = [
    Layout("A level and a colon", "error: Boom", rf"(?P<level>(?i:{_LEVEL})): "),
    Layout("A level in brackets", "[error] Boom", rf"[\[<](?P<level>(?i:{_LEVEL})) *+[\]>]:?"),
    Layout("A level in capitals", "ERROR Boom", rf"(?P<level>{_LEVEL})\s[ :|-]*+"),
]

TEXT_LAYOUTS = [*FIXED, *COMMON, *UNDATED, *ENVELOPED]
