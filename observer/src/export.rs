//! `export`: a session for other tools, and for papers.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use observer_analysis::timeline::Panel;
use observer_report::export::{
    ExportError, ExportFormat, ExportInput, ExportOutput, FORMATS, FigureWidth, figure,
};

use super::input::{Inputs, TimeRange, variant};
use super::output::{contents, refuse_users_file, write_file};
use super::{Error, say};

/// Over three hours at the usual interval.
const COLUMNS: usize = 1 << 17;
const FIGURE_EXTENSIONS: [&str; 3] = ["pdf", "svg", "png"];
/// Each width's name and help.
const WIDTHS: [(FigureWidth, &str, &str); 2] =
    [(FigureWidth::Single, "single", "3.33 inches"), (FigureWidth::Double, "double", "7 inches")];

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[command(flatten)]
    inputs: Inputs,
    #[arg(long, value_parser = one_of(FORMATS, |format| PossibleValue::new(format.name).help(format.about)))]
    format: &'static ExportFormat,
    /// The file to write
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    range: TimeRange,
    /// Only this rank and its GPUs. May repeat
    #[arg(long, value_delimiter = ',', value_name = "N")]
    rank: Vec<u32>,
    /// What a figure or CSV holds, such as memory,utilization [default: memory for a figure]
    #[arg(long, value_delimiter = ',', value_name = "NAME", value_parser = variant::<Panel>())]
    panels: Vec<Panel>,
    /// A figure's width, in columns of a paper
    #[arg(long, default_value = "single", value_parser = width_parser())]
    width: FigureWidth,
}

fn width_parser() -> impl TypedValueParser<Value = FigureWidth> {
    one_of(&WIDTHS, |&(_, name, help)| PossibleValue::new(name).help(help))
        .map(|&(width, ..)| width)
}

/// Parses one of `values`. `describe` gives each value's name and its help.
fn one_of<T: Sync>(
    values: &'static [T],
    describe: fn(&T) -> PossibleValue,
) -> impl TypedValueParser<Value = &'static T> {
    PossibleValuesParser::new(values.iter().map(describe)).map(move |name| {
        let value = values.iter().find(|value| describe(value).matches(&name, false));
        value.expect("clap has checked the name")
    })
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let Arguments { inputs, format, out, range, rank: ranks, panels, width } = arguments;
    inputs.refuse_as_output(out)?;
    let (picture, mut chart) = inputs.chart(*range, COLUMNS)?;
    let ranks: &[u32] = if chart.ranks().is_empty() && *ranks == [0] { &[] } else { ranks };
    if let Some(rank) = ranks.iter().find(|rank| !chart.ranks().contains(rank)) {
        return Err(Error::Input(format!("the session has no rank {rank}")));
    }
    if !ranks.is_empty() {
        chart.tracks.retain(|track| ranks.iter().any(|&rank| track.is_of(Some(rank))));
        chart.bands.retain(|band| band.rank.is_none_or(|rank| ranks.contains(&rank)));
        chart.stacks.retain(|stack| stack.rank.is_some_and(|rank| ranks.contains(&rank)));
    }
    chart.tracks.retain(|track| panels.is_empty() || panels.contains(&track.signal.panel()));
    let input = ExportInput { summary: &picture.summary, chart: &chart, panels, width: *width };
    match (format.prepare)(input) {
        Ok(ExportOutput::File(write)) => {
            write_file(out, write)?;
            say(&format!("wrote {}", out.display()));
        }
        Ok(ExportOutput::Figure(files)) => write_figure(arguments, files)?,
        Err(ExportError::NoData(why)) => return Err(Error::Input(why)),
        Err(ExportError::Io(error)) => return Err(error.into()),
    }
    Ok(0)
}

/// The user did not name every file, so those may replace only an earlier figure's.
fn write_figure(arguments: &Arguments, files: Vec<(&str, Vec<u8>)>) -> Result<(), Error> {
    let stem = stem(&arguments.out);
    let earlier = contents(&stem.with_added_extension("svg")).unwrap_or_default();
    for (extension, bytes) in &files {
        let path = stem.with_added_extension(extension);
        arguments.inputs.refuse_as_output(&path)?;
        if path != arguments.out {
            refuse_users_file(&path, |old| old == bytes || figure::is_of(&earlier, old))?;
        }
    }
    for (extension, bytes) in files {
        write_file(&stem.with_added_extension(extension), |file| file.write_all(&bytes))?;
    }
    say(&format!("wrote {}.pdf, .svg, .png, .csv and .txt", stem.display()));
    Ok(())
}

fn stem(out: &Path) -> PathBuf {
    let extension = out.extension().unwrap_or_default().to_ascii_lowercase();
    if out.is_dir() || out.as_os_str().as_encoded_bytes().ends_with(b"/") {
        out.join("figure")
    } else if FIGURE_EXTENSIONS.iter().any(|known| extension == *known) {
        out.with_extension("")
    } else {
        out.into()
    }
}
