//! Progress and logs, on standard error: bars on a terminal, plain lines elsewhere.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::platform::store::Digest;
use crate::report::progress::{self, Meter};
use crate::text;

/// Without a terminal, smaller transfers than this get no line of their own.
const WORTH_A_LINE: u64 = 1 << 20;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn say(line: &str) {
    BARS.suspend(|| writeln!(std::io::stderr(), "{}", text::redact(line)).ok());
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Usual,
    /// With no bars, even on a terminal.
    Lines,
    Quiet,
    Verbose,
    /// As Compose reads it from buildx. It shows any other line only after a failure.
    BuildKitJson,
}

pub fn install(style: Style) {
    let most = match style {
        Style::Quiet => Level::WARN,
        Style::Verbose => Level::DEBUG,
        Style::Usual | Style::Lines | Style::BuildKitJson => Level::INFO,
    };
    let show = if style == Style::BuildKitJson { say_in_json } else { say };
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Lines { most, show })).ok();
    let has_bars = style == Style::Usual
        && std::io::stderr().is_terminal()
        && std::env::var_os("CI").is_none()
        && !BARS.is_hidden();
    progress::install(Box::new(move |label, total| {
        Box::new(if has_bars { bar(label, total) } else { line(label, total) })
    }));
}

/// As the log of one step, which is all the build.
fn say_in_json(line: &str) {
    static START: LazyLock<String> = LazyLock::new(|| jiff::Timestamp::now().to_string());
    let step = Digest::of(&*START);
    let data = BASE64_STANDARD.encode(text::redact(line) + "\n");
    let status = serde_json::json!({
        "vertexes": [{"digest": step, "name": "mlimg", "started": *START}],
        "logs": [{"vertex": step, "stream": 2, "data": data, "timestamp": jiff::Timestamp::now().to_string()}],
    });
    writeln!(std::io::stderr().lock(), "{status}").ok();
}

fn line(label: &str, total: Option<u64>) -> ProgressBar {
    match total {
        None => tracing::info!("{label}"),
        Some(total @ WORTH_A_LINE..) => tracing::info!("{label} ({})", HumanBytes(total)),
        Some(_) => tracing::debug!("{label}"),
    }
    ProgressBar::hidden()
}

fn bar(label: &str, total: Option<u64>) -> ProgressBar {
    let template = if total.is_some() {
        "{spinner} {wide_msg} {bar:24} {bytes:>10} / {total_bytes:<10}"
    } else {
        "{spinner} {msg} ({elapsed})"
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
    let bar = ProgressBar::new(total.unwrap_or(0)).with_style(style).with_finish(ProgressFinish::AndClear);
    let bar = BARS.add(bar.with_message(label.to_owned()));
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

impl Meter for ProgressBar {
    fn advance(&self, bytes: u64) {
        self.inc(bytes);
    }

    fn reset_to(&self, bytes: u64) {
        self.set_position(bytes);
    }
}

struct Lines {
    most: Level,
    show: fn(&str),
}

impl<S: Subscriber> Layer<S> for Lines {
    /// Only mlimg's own events: an HTTP library's could show a header.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= self.most && metadata.target().starts_with("mlimg")
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let prefix = if *event.metadata().level() == Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &Field, message: &dyn std::fmt::Debug| (self.show)(&format!("{prefix}{message:?}")));
    }
}
