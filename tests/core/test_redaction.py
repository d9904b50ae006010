"""No key reaches a journal, however a tool prints it. All the keys here are made up."""

import gzip
import json
import re

import pytest
from scripts import TASK, guard_with, rule

from guardrail.testing import ScriptedModel, call
from guardrail.util.redaction import Redactor

SIGN = "Xw4Xw4Xw4"
KEY = "sk-proj-" + "Xw4" * 12
BODY = "\n".join(["Xw4" * 20] * 3)
VARIABLES = {
    "QUOTED_PASSWORD": "Xw4Xw4Xw4\"and'é\\more",
    "LINES_SECRET": "first Xw4Xw4Xw4 line\nsecond Xw4Xw4Xw4 line",
    "PLAIN_TOKEN": "Xw4" * 15,
}
LEAKS = {
    "after a colour code": f"\x1b[32m{KEY}\x1b[0m",
    "split by colour codes": f"\x1b[01;31m\x1b[Ksk-\x1b[m\x1b[K{KEY[3:]}",
    "after a tab": f"name\t{KEY}",
    "in an encoded URL": f"/login?to=%2F%3Fapi%3D{KEY}",
    "lower-case bearer": "authorization: bearer " + "Xw4" * 9,
    "basic authentication": "Authorization: Basic " + "Xw4" * 5,
    "private key": f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
    "the head of a private key": f"-----BEGIN PRIVATE KEY-----\n{BODY[:40]}",
    "the tail of a private key": f"{BODY[:40]}\n-----END EC PRIVATE KEY-----",
    "password in a URL": f"redis://:{SIGN}@p@cache.example:6379",
    "a line of .env": f"MAIL_SECRET={SIGN}abc",
    "a password in YAML": f"db:\n  password: {SIGN}\n",
    "a key with spaces round its sign": f"AWS_SECRET_ACCESS_KEY = w/{SIGN}",
    "a key in JSON": json.dumps({"user": "me", "apiKey": f"{SIGN} {SIGN}"}),
    "a password in code": f"connect(host, password='{SIGN}')",
    "a header": f"X-Api-Key: {SIGN}",
    "an option": f"login --password {SIGN}",
    "an XML element": f"<password>{SIGN}</password>",
    "a token in a URL": f"/feed?page=2&access_token={SIGN}",
    "a name with a qualifier": f"DB_PASSWORD_PROD={SIGN} API_KEY_2={SIGN}",
    "a connection string": f"Server=db;Uid=sa;Pwd={SIGN};",
    "a typed setting": f'password: str = "{SIGN}"',
    "a variable in Kubernetes": f"- name: DB_PASSWORD\n  value: {SIGN}",
    "another scheme of authorization": f"Authorization: Token {SIGN}",
    "a vendor's format": f"SG.{SIGN}{'a' * 13}.{'b' * 43}",
    **{f"the variable {name}": value for name, value in VARIABLES.items()},
    "a variable inside JSON": json.dumps({"password": VARIABLES["QUOTED_PASSWORD"]}),
    "cut by a quotation": f"{'x' * 135} {VARIABLES['PLAIN_TOKEN']}",
    "cut by the limit on outputs": f"{'x ' * 24_988}{VARIABLES['PLAIN_TOKEN']}{' y' * 30_000}",
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_key_in_a_command_or_its_output_stays_out_of_the_journal(case, tmp_path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    model, messages = ScriptedModel(lambda _: call("bash", command=f"echo {LEAKS[case][:500]}")), [TASK]
    with guard_with(rule({"loop": True}, {"nudge": "{last_call} {last_output}"})).watch(
        journal=tmp_path
    ) as run:
        while not run.interventions:
            messages = run.step(messages + model.step(messages, lambda *_: LEAKS[case]))
    journal = gzip.decompress(next(tmp_path.iterdir()).read_bytes()).decode()
    assert SIGN not in journal
    assert "[redacted]" in journal


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mFAILED\x1b[0m tests/test_task-scheduler-with-a-long-name.py",
        "http://localhost:8000/users/me@example",
        "API_KEY=os.environ.get('X2') and SORT_KEY=some_long_function_2(x)",
        "password = request.form['password']; token = next_token; login(password=password)",
        "def login(user: str, password: str, api_key: Optional[str] = None, max_tokens=100000):",
        'if token == "operator": secret = self.secret; input("Password: ") + "x"',
        "PWD=/home/me/project DB_PASSWORD=${DB_PASSWORD} primary_key=True",
        "--- PASS: TestLogin (0.00s)\nPASS: tests/login\npass=1024 fail=0\npass: 97.5%\nbypass=always",
        "class User:\n    password: str\n    api_key: SecretStr\n    secret: str | None = None",
        "Args:\n    password: The user's password.\n    api_key: a key for the service",
        "save({\n  user: name,\n  password: hashedPassword\n})\nconnect(\n    password=db_password\n)",
        "password = new_password\napi_key = given or default_key\nsecret = await fetch_secret",
        "try:\n    check(password)\nexcept KeyError:\n    pass\nelse: pass",
        "docker run -u 1000:1000 app && curl -u $USER:$PASSWORD localhost && mysql -p shop -P3306",
        "fields = ('password', 'username'); only('password', 'email'); getenv('API_KEY', '')",
        "cookie = request.cookies.get('session')\nCookie: a small file\nENV API_KEY $API_KEY",
        "PASSWORD_MIN_LENGTH=12 TOKEN_URL=https://a.example/oauth2/token cache_key='user:12345:profile'",
        "key = sha256digest; auth = md5sum2base64(x); object_key: reports/2024/q1.csv; ssh://git@example.org",
        "| password | email |\n| api_key | string |\ntoken\t12345678\nsecrets: inherit\napi_keys = []",
        "id,token,pos\n1,running,VERB\n\nsuite,pass,fail\nmodels,102400,0",
        "from auth import user, password\nfrom views import login, logout",
        "secrets:\n  - db_password\napi_keys:\n  - name: search\n    passwords: [load(path)]",
        "run(['gh', '--with-token', '--verbose']); passwords = load_passwords(path)",
        "commit 8f14e45fceea167a5a36dedd4bea2543a1b2c3d4",
    ],
)
def test_ordinary_text_is_left_as_it_is(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize("name", ["DB_PASSWORD", "export API_TOKEN", "     7\tSECRET", "spring.db.password"])
@pytest.mark.parametrize("value", ["$ecr3t!x", "abc(12)", "my.secret.word", "[abc123]", "open_sesame"])
def test_the_value_on_a_line_of_settings_is_hidden_even_if_it_looks_like_code(name, value):
    assert Redactor().text(f"A=1\n{name}={value}\r\nB=2") == f"A=1\n{name}=[redacted]\r\nB=2"


@pytest.mark.parametrize(
    "marked",
    [
        "db:\n  password: «my_pass_word»\n  port: 5432",
        "+  api_key: «openSesame»  # staging",
        "config.yml:3:  - db_password: «correct horse battery staple»",
        "DB_PASSWORD=«correct horse battery»\nDEBUG=1",
        "DB_PASSWORD=«open_sesame» npm test",
        "[client]\nuser = me\npassword = «my_pass_word»",
        "password=«my_pass_word»",
        "echo 'password: «my_pass_word»' > a.yml; login --password=«openSesame» now",
        "password = «correct horse battery»",
        "host=db user=me pass=«hunter2x» sslmode=off",
        "auth: {user: 'me', pass: '«hunter2x»'}",
        "> Cookie: theme=«dark; sid=a1b2c3d4»\n> Accept: */*",
        "Set-Cookie: sid=«a1b2c3d4; Path=/; HttpOnly»",
        "curl -H 'Cookie: sid=«a1b2c3d4»' -b 'id=«e5f6a7»' localhost",
        "curl -s \\\n  -u admin:«hunter2x» localhost",
        'curl --user "admin:«hunter2x»" localhost',
        "mysql -u root -p«hunter2x» shop; sshpass -p '«open sesame»' ssh box",
        "FROM debian\nENV DB_PASSWORD «open sesame»\nRUN make",
        "aws configure set aws_secret_access_key «abcdefgh»",
        "define( 'DB_PASSWORD', '«open sesame»' );",
        'System.setProperty("db.password", "«hunter2x»");',
        '#define WIFI_PASSWORD "«hunter2x»"',
        '<add key="SmtpPassword" value="«hunter2x»"/>',
        '[{"name": "DB_PASSWORD", "value": "«hunter2x»"}]',
        "CREATE USER me IDENTIFIED BY '«hunter2x»';",
        "machine example.org login me password «hunter2x»",
        "PASSWORD ?= «hunter2x»",
        'get(url, auth=("admin", "«hunter2x»"))',
        'variable "db_password" {\n  default = "«hunter2x»"\n}',
        "keytool -storepass «hunter2x»",
        "storePassword '«hunter2x»'",
        'const apiKey: string = "«open_sesame»";',
        'API_KEY: Optional[str] = "«open_sesame»"',
        'password = b"«hunter2x»"; connect(api_key=SecretStr("«hunter2x»"))',
        'os.environ.get("DB_PASSWORD", "«hunter2x»")',
        "const password = process.env.DB_PASSWORD || '«hunter2x»';",
        "  - DB_PASSWORD=${DB_PASSWORD:-«hunter2x»}",
        "password: |\n  «hunter2x»\nport: 1",
        "TOKEN_GITHUB=«Xw4Xw4Xw4Xw4» DB_PASSWORD_RO=«Xw4Xw4Xw4Xw4» AZURE_PAT=«Xw4Xw4Xw4Xw4»",
        "API_KEYS=«Xw4Xw4Xw4Xw4,Xw4Xw4Xw4Xw4»",
        'stripe_key = "«Xw4Xw4Xw4Xw4»"',
        '{"auths": {"registry.example": {"auth": "«Xw4Xw4Xw4Xw4==»"}}}',
        "    client-key-data: «Xw4Xw4Xw4Xw4»",
        "GET /maps?key=«Xw4Xw4Xw4Xw4»&sig=«Xw4Xw4Xw4Xw4%3D»&page=2",
        "passwords:\n  - «hunter2pw»\n  - '«open sesame»'  # old\nhosts:\n  - example.org",
        "     1\tapi_keys:\n     2\t- «abcdefgh»\n     3\tport: 8000",
        "+access_tokens:\n+  - «abcdefgh»\n+  - ${TOKEN}",
        "api_keys: [«abcdefgh», «ijklmnop»]",
        'user,password,role\nann,«hunter2pw»,admin\n"b, c","«open,sesame»",dev\n\nnext,line,here',
        "\ufeffUser name,Secret access key\r\nann,«abcdefgh/ijklmnop»\r\n",
        "     1\tid;api_token\n     2\t1;«abcdefgh»\n     3\t2;",
        "id\tpassword\n1\t«hunter2pw»\n2\tNULL",
        " id | password  \n----+----------\n  1 | «hunter2pw»\n(1 row)",
        "+---+--------+\n| id | secret |\n+---+--------+\n| 1 | «hunter2pw» |\n+---+--------+",
        "API_KEYS=«abcdefgh,ijklmnop»\nSECRETS=«open_sesame»\nADMIN_PASSWORDS='«open sesame»'",
        'settings = {"api_keys": ["«abcdefgh", "ijklmnop»"], "port": 1}',
        "run(['mysql', '--password', '«open_sesame»', 'shop'])",
        "| name | value |\n| DB_PASSWORD | «hunter2x» |",
        " smtp_password | «hunter2x»\nAPI_TOKEN\t«hunter2x»",
        "git clone https://«Xw4Xw4Xw4Xw4Xw4Xw4Xw4»@example.org/shop.git",
    ],
)
def test_only_the_secret_is_hidden_in_a_text_and_in_a_calls_arguments(marked):
    text = re.sub("[«»]", "", marked)
    expected = re.sub("«.*?»", "[redacted]", marked)
    assert Redactor().text(text) == expected
    assert json.loads(Redactor().text(json.dumps({"content": text}))) == {"content": expected}


def test_a_password_that_is_a_number_is_hidden():
    fields = {"password": 48151623, "max_tokens": 100000, "secret": True}
    assert Redactor().json(fields) == {**fields, "password": "[redacted]"}


def test_a_field_is_hidden_by_the_name_of_its_header_list_or_pair():
    def fields(secret):
        pairs = [{"name": "DB_PASSWORD", "value": secret}, {"name": "MODE", "value": "production"}]
        return {"Authorization": secret, "STRIPE_KEY": secret, "api_key": [secret], "env": pairs}

    assert Redactor().json(fields("Xw4Xw4Xw4Xw4")) == fields("[redacted]")


def test_an_argument_is_hidden_by_the_option_before_it():
    words = ["mysql", "--password", "open_sesame", "--with-token", "--verbose", "shop"]
    assert Redactor().json({"args": words}) == {"args": [*words[:2], "[redacted]", *words[3:]]}


def test_a_value_of_plain_words_is_hidden_by_its_name_and_json_stays_valid():
    arguments = {"command": 'DB_PASSWORD=open_sesame run --config \'{"secret": "a \\"b\\" c"}\'', "n": 1}
    cleaned = Redactor().json({"arguments": json.dumps(arguments), "input": {"api_key": "abcdef"}})
    assert cleaned["input"] == {"api_key": "[redacted]"}
    assert json.loads(cleaned["arguments"]) == {
        "command": 'DB_PASSWORD=[redacted] run --config \'{"secret": "[redacted]"}\'',
        "n": 1,
    }
