//! Secrets that are the values of options, in a command and in any script that it holds.

use super::keys::has_extension;
use super::names::{in_name, is_number, is_secret_name, is_setting, lists, may_take_several};

/// The short option by which these take a password, which may follow it with no space.
const PASSWORD_OPTIONS: [(&str, &str); 4] = [
    (
        "-p",
        "login sshpass mysql mysqldump mysqladmin mariadb mongo mongosh mongodump mongorestore \
         cqlsh twine 7z 7za unrar",
    ),
    ("-P", "sqlcmd ipmitool zip unzip mosquitto_pub mosquitto_sub"),
    ("-a", "redis-cli valkey-cli"),
    ("-w", "ldapsearch"),
];
/// To these, `-p` is a partition, a prefix, a prompt or a switch.
const WITHOUT_PASSWORD: &str = "mkdir rmdir mktemp cp scp rsync install tar patch git cargo make \
    tmux srun sbatch salloc sinfo squeue pytest conda mamba micromamba uv virtualenv compose \
    docker-compose llama-cli llama-bench perl read";
/// Those of them whose options end at the first word that is no option and no option's value.
const LAUNCHERS: &str = "srun sbatch salloc conda mamba micromamba uv";
/// To these, `-u` is `USER:GROUP`.
const WITH_GROUP: &str = "docker podman nerdctl";
const USER_OPTIONS: [&str; 5] = ["-u", "-U", "--user", "--username", "--proxy-user"];
/// After the `-p` of a program that we do not know, a word such as `bf16` or `train` stays.
const MAX_PLAIN_CHARS: usize = 5;
/// After `login`, a word this long is a key, though it may look like a commit's hash.
const MIN_LOGIN_KEY_CHARS: usize = 20;
/// As in `ssh host "sh -c '...'"`.
const MAX_NESTING: usize = 4;
const OPERATORS: [&str; 7] = ["&&", "||", "|", ";", "&", ">", "<"];
const QUOTES: [char; 2] = ['"', '\''];

/// What the word before says of the next.
#[derive(Clone, Copy, Default)]
enum ExpectedWord {
    #[default]
    Anything,
    Secret {
        may_repeat: bool,
    },
    AnotherSecret,
    User,
    MaybePassword,
}

/// One command of a script, as far as it has been read.
#[derive(Default)]
struct CommandScanner<'a> {
    /// The last word that named a program that we know.
    program: &'a str,
    has_user: bool,
    follows_option: bool,
    next: ExpectedWord,
}

pub(super) fn find<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let mut secrets = Vec::new();
    find_nested(words, 0, &mut secrets);
    secrets
}

fn find_nested<'a>(words: &[&'a str], depth: usize, secrets: &mut Vec<&'a str>) {
    let mut command = CommandScanner::default();
    for &word in words {
        if OPERATORS.contains(&word) {
            command = CommandScanner::default();
            continue;
        }
        let next = std::mem::take(&mut command.next);
        let value = command.secret_in_value(word, next);
        secrets.extend(value);
        secrets.extend(command.read_option(word));
        if value.is_none() {
            command.read_program(word);
        }
        command.follows_option = word.starts_with('-') && !word.contains('=');
        if depth < MAX_NESTING
            && word.contains(|character: char| {
                character.is_whitespace() || QUOTES.contains(&character)
            })
        {
            find_nested(&split(word), depth + 1, secrets);
        }
    }
}

impl<'a> CommandScanner<'a> {
    fn secret_in_value(&mut self, word: &'a str, next: ExpectedWord) -> Option<&'a str> {
        // A key may start with a dash.
        let is_option = word.starts_with("--") || word.starts_with('-') && word.len() <= 3;
        let is_secret = match next {
            _ if is_option || is_setting(word) => false,
            ExpectedWord::Secret { may_repeat } => {
                self.next =
                    if may_repeat { ExpectedWord::AnotherSecret } else { ExpectedWord::Anything };
                true
            }
            ExpectedWord::AnotherSecret => {
                let is_another = word.starts_with(char::is_alphanumeric)
                    && !word.contains(char::is_whitespace)
                    && !word.trim_end_matches('=').contains('=')
                    && !is_file_or_program(word);
                self.next = if is_another { next } else { ExpectedWord::Anything };
                is_another
            }
            ExpectedWord::User => return self.password_after_user(word),
            ExpectedWord::MaybePassword => self.may_be_password(word),
            ExpectedWord::Anything => {
                self.program == "login"
                    && word.len() >= MIN_LOGIN_KEY_CHARS
                    && word.chars().all(|character| in_name(character) && character != '.')
            }
        };
        is_secret.then_some(word)
    }

    /// Gives the secret, if it is joined to the option or the name.
    fn read_option(&mut self, word: &'a str) -> Option<&'a str> {
        let word = word.trim_start_matches('(');
        let (name, value) =
            word.split_once('=').map_or((word, None), |halves| (halves.0, Some(halves.1)));
        let password = PASSWORD_OPTIONS
            .iter()
            .find(|option_and_programs| lists(option_and_programs.1, self.program))
            .map(|option_and_programs| option_and_programs.0);
        let joined = |option: &str| word.strip_prefix(option).filter(|rest| !rest.is_empty());
        let next = if value.is_none() && !word.starts_with('-') {
            return None;
        } else if name.chars().all(in_name) && is_secret_name(name) || password == Some(name) {
            ExpectedWord::Secret { may_repeat: may_take_several(name) }
        } else if let Some(password) = password.and_then(joined) {
            return Some(password);
        } else if USER_OPTIONS.contains(&name) {
            ExpectedWord::User
        } else if name == "-p" && password.is_none() {
            ExpectedWord::MaybePassword
        } else {
            let user = joined("-u").filter(|user| user.contains(':'));
            return user.and_then(|user| self.password_after_user(user));
        };
        let Some(value) = value else {
            self.next = next;
            return None;
        };
        let secret = match next {
            ExpectedWord::Secret { .. } => Some(value).filter(|value| !is_setting(value)),
            next => self.secret_in_value(value, next),
        };
        self.next = ExpectedWord::Anything;
        secret
    }

    fn read_program(&mut self, word: &'a str) {
        let name = word.rsplit('/').next().unwrap_or(word);
        let known = PASSWORD_OPTIONS
            .iter()
            .map(|option_and_programs| option_and_programs.1)
            .chain([WITHOUT_PASSWORD, WITH_GROUP, "curl"]);
        if known.flat_map(|programs| programs.split(' ')).any(|program| program == name) {
            self.program = name;
        } else if self.begins_command(word) {
            self.program = "";
        }
    }

    /// A launcher's options end where its command begins.
    fn begins_command(&self, word: &str) -> bool {
        let is_operand = !word.starts_with('-') && !self.follows_option;
        let is_among = |programs| lists(programs, self.program);
        // `docker run -v ./data:/data` names no program.
        is_program(word) && (is_among(WITHOUT_PASSWORD) || is_operand && is_among(WITH_GROUP))
            || is_operand && is_among(LAUNCHERS)
    }

    fn password_after_user(&mut self, user: &'a str) -> Option<&'a str> {
        let is_other = lists(WITH_GROUP, self.program) || user.contains("://");
        let Some((_, password)) = user.split_once(':').filter(|_| !is_other) else {
            // `python -u train.py` names no user.
            self.has_user |= !is_other && !is_file_or_program(user);
            return None;
        };
        // It may be a port or a group's id.
        (self.program == "curl" || !is_port(password)).then_some(password)
    }

    fn may_be_password(&mut self, word: &str) -> bool {
        if lists(WITHOUT_PASSWORD, self.program) {
            self.program = "";
            return false;
        }
        let is_numbers = word.trim_end_matches("/tcp").split([':', '.', ',', '-']).all(is_port);
        let is_place = word.starts_with(['/', '.', '~', '[']) || word.contains("://");
        let is_plain = word.len() <= MAX_PLAIN_CHARS
            || word.contains(char::is_whitespace)
            || is_file_or_program(word);
        let is_pid = is_number(word) && !self.has_user;
        !(is_numbers || is_pid || is_place || is_plain && !self.has_user)
    }
}

fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok()
}

fn is_program(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word);
    name.starts_with("python")
        || ["sh", "bash", "torchrun"].contains(&name)
        || word.starts_with("./")
        || name.ends_with(".py")
        || name.ends_with(".sh")
}

/// A model's name, such as `org/model`, counts as a file.
fn is_file_or_program(word: &str) -> bool {
    let is_plain =
        word.chars().all(|character| character.is_alphanumeric() || "-_./~:*".contains(character));
    is_plain && (word.contains('/') || has_extension(word) || is_program(word))
}

/// The words of a shell's script, or the strings of a list, without their quotes. A shell's own
/// parser would refuse text that is neither, and would not say where each word was.
fn split(mut rest: &str) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = rest
            .trim_start_matches(|character: char| character.is_whitespace() || character == ',');
        let Some(first) = rest.chars().next() else { return words };
        let quoted = rest.strip_prefix(QUOTES).and_then(|inside| inside.split_once(first));
        let word;
        (word, rest) = quoted.unwrap_or_else(|| rest.split_at(length_of_word(rest)));
        match word.strip_suffix(';').filter(|last| quoted.is_none() && !last.is_empty()) {
            Some(last) => words.extend([last, ";"]),
            None => words.extend(Some(word).filter(|&word| word != "\\")),
        }
    }
}

/// Up to a space, or to a quote that opens a string.
fn length_of_word(text: &str) -> usize {
    let mut pairs = text.chars().zip(text.char_indices().skip(1));
    let end = pairs.find(|&(before, (_, character))| {
        character.is_whitespace() || QUOTES.contains(&character) && "=([{:".contains(before)
    });
    end.map_or(text.len(), |(_, (at, _))| at)
}
