//! The command as a user meets it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use safetensors::SafeTensors;

fn ferrokern(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern"));
    command.args(arguments.split(' ')).current_dir(folder).env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
}

/// A folder with the demo's inputs.
fn inputs() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    assert!(ferrokern(folder.path(), "demo --device cpu --save .").status.success());
    folder
}

#[test]
fn without_a_gpu_the_demo_runs_the_kernels_on_the_simulator() {
    let demo = ferrokern(Path::new("."), "demo");
    let table = String::from_utf8(demo.stdout).unwrap();
    assert!(demo.status.success() && table.starts_with("On sim"), "{table}");
    assert!(
        ["LINEAR_", "TRIANGLE_", "ATTENTION_", "MLA_", "MIXER_", "FLOATS_", "LATENT_"]
            .iter()
            .all(|family| table.contains(family)),
        "{table}"
    );
}

#[test]
fn run_writes_the_outputs_and_says_where_it_ran() {
    let folder = inputs();
    let run = ferrokern(
        folder.path(),
        "run linear-attention -i linear-attention.safetensors -o out --return-state --scale -2e-1",
    );
    assert_eq!(String::from_utf8(run.stderr).unwrap(), "ran on cpu\n");
    let bytes = fs::read(folder.path().join("out")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.tensor("out").unwrap().shape(), [2, 128, 4, 24]);
    assert_eq!(file.tensor("state").unwrap().shape(), [2, 4, 24, 24]);
}

#[test]
fn verbose_names_the_kernels_and_why_others_were_passed_over() {
    let folder = inputs();
    let plan = |flags: &str| {
        let arguments =
            format!("run int8-attention -i int8-attention.safetensors -o out --device sim --verbose{flags}");
        String::from_utf8(ferrokern(folder.path(), &arguments).stderr).unwrap()
    };
    assert!(plan("").contains("passed over: the precision is exact"));
    assert!(plan(" --out-dtype bf16").contains("ATTENTION_HOPPER_64"));
}

#[test]
fn bad_input_gets_one_line_and_leaves_the_output() {
    let folder = inputs();
    let whole = fs::read(folder.path().join("mla-expand.safetensors")).unwrap();
    fs::write(folder.path().join("cut"), &whole[..whole.len() / 2]).unwrap();
    fs::write(folder.path().join("out"), "earlier").unwrap();
    for (arguments, cause) in [
        ("mla-expand -i cut", "cut short"),
        ("mla-expand -i absent", "cannot read \"absent\""),
        ("mla-expand -i linear-attention.safetensors", "hidden is missing"),
        ("mla-expand -i mla-expand.safetensors --kv-heads 5", "kv_heads is 5"),
        ("mla-expand -i mla-expand.safetensors --device cuda", "no usable CUDA GPU"),
        ("linear-attention -i linear-attention.safetensors -i int8-attention.safetensors", "q stands in more than one"),
        ("triangle-update -i triangle-update.safetensors --prefix block.", "block.layer_norm_in.weight is missing"),
    ] {
        let run = ferrokern(folder.path(), &format!("run {arguments} -o out"));
        let message = String::from_utf8(run.stderr).unwrap();
        assert!(run.status.code() == Some(1) && message.contains(cause) && message.lines().count() == 1, "{message}");
        assert_eq!(fs::read_to_string(folder.path().join("out")).unwrap(), "earlier");
    }
}

#[test]
fn a_misplaced_or_negative_flag_is_named() {
    let folder = inputs();
    for (arguments, flag) in [("-i more int8-attention", "'-i'"), ("int8-attention --window -1", "'--window")] {
        let run = ferrokern(folder.path(), &format!("run {arguments} -i int8-attention.safetensors -o out"));
        let message = String::from_utf8(run.stderr).unwrap();
        assert!(run.status.code() == Some(2) && message.contains(flag), "{message}");
    }
}

#[test]
#[cfg(unix)]
fn an_output_that_cannot_be_a_file_is_refused() {
    let folder = inputs();
    std::os::unix::fs::symlink("absent", folder.path().join("dangling")).unwrap();
    for output in [".", "new/", "dangling"] {
        let run = ferrokern(folder.path(), &format!("run mla-expand -i mla-expand.safetensors -o {output}"));
        assert!(String::from_utf8(run.stderr).unwrap().contains("is not a regular file"), "{output}");
    }
}

#[test]
fn info_says_why_there_is_no_gpu() {
    let info = ferrokern(Path::new("."), "info");
    assert!(info.status.success() && String::from_utf8(info.stdout).unwrap().contains("no usable CUDA GPU"));
}

#[test]
fn bench_shows_the_chosen_rows_beside_their_floors() {
    let table = String::from_utf8(ferrokern(Path::new("."), "bench S72 --device sim").stdout).unwrap();
    assert!(table.lines().count() == 3 && table.contains("floor") && table.contains("f32 B2 S72 H4/4 D32"), "{table}");
    assert_eq!(ferrokern(Path::new("."), "bench nothing --device sim").status.code(), Some(1));
}

#[test]
fn a_lying_header_is_refused_before_anything_is_allocated() {
    let folder = tempfile::tempdir().unwrap();
    let with_length = |header: String| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 16]].concat();
    let tensor = |shape: &str, end: u64| {
        with_length(format!(r#"{{"x":{{"dtype":"F32","shape":[{shape}],"data_offsets":[0,{end}]}}}}"#))
    };
    let nothing = "4294967296,4294967296,4294967296,0";
    for file in [
        Vec::new(),
        u64::MAX.to_le_bytes().into(),
        [&(1u64 << 26).to_le_bytes()[..], b"{}"].concat(),
        with_length("[".repeat(100_000)),
        tensor("1,1,1,1099511627776", 16),
        tensor("1,1,1,1099511627776", 1 << 42),
        tensor("4294967296,4294967296,1,4", 16),
        tensor(nothing, 0)[..tensor(nothing, 0).len() - 16].into(),
    ] {
        fs::write(folder.path().join("in"), file).unwrap();
        let run = ferrokern(folder.path(), "run quantize-int8 -i in -o out");
        let message = String::from_utf8(run.stderr).unwrap();
        assert!(
            run.status.code() == Some(1) && message.contains("\"in\"") && message.lines().count() == 1,
            "{message}"
        );
    }
}

#[test]
#[cfg(unix)]
fn a_failed_write_keeps_the_earlier_output() {
    let folder = inputs();
    fs::write(folder.path().join("out"), "earlier").unwrap();
    let files = fs::read_dir(&folder).unwrap().count();
    let limited = "trap '' XFSZ; ulimit -f 8; exec \"$0\" run mla-expand -i mla-expand.safetensors -o out --device cpu";
    let run = Command::new("sh").args(["-c", limited, env!("CARGO_BIN_EXE_ferrokern")]).current_dir(&folder).output();
    assert!(String::from_utf8(run.unwrap().stderr).unwrap().starts_with("error: cannot write"));
    assert_eq!(fs::read_to_string(folder.path().join("out")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), files, "a temporary file is left");
}

#[test]
fn the_output_is_checked_before_any_input() {
    let folder = tempfile::tempdir().unwrap();
    for (output, cause) in [("absent/out", "is in no existing folder"), (&"x".repeat(300), "cannot be written")] {
        let run = ferrokern(folder.path(), &format!("run mla-expand -i absent -o {output}"));
        let message = String::from_utf8(run.stderr).unwrap();
        assert!(message.starts_with("error: --output") && message.contains(cause), "{message}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn too_little_memory_is_an_error_and_too_few_threads_change_nothing() {
    let folder = inputs();
    let run = |setting: &str| {
        let script =
            format!("{setting}; exec \"$0\" run triangle-update -i triangle-update.safetensors -o out --device cpu");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_ferrokern")]).env("RAYON_NUM_THREADS", "4");
        shell.current_dir(&folder).output().unwrap()
    };
    let output_under =
        |setting: &str| run(setting).status.success().then(|| fs::read(folder.path().join("out")).unwrap());
    let wanted = output_under("true").unwrap();
    // No thread with such a stack can start.
    assert!(output_under("export RUST_MIN_STACK=1000000000000000").unwrap() == wanted);

    let limit = |mib: usize| format!("ulimit -v {}", mib << 10);
    let least = (1..200).find(|&mib| output_under(&limit(mib)).is_some_and(|output| output == wanted)).unwrap();
    // Much further down, the program itself does not load.
    for mib in least - 3..least {
        let failed = run(&limit(mib));
        let message = String::from_utf8(failed.stderr).unwrap();
        assert!(failed.status.code() == Some(1) && message.contains("out of memory"), "{message}");
    }
}

#[test]
fn the_environment_picks_the_gpu_to_plan_for() {
    let folder = inputs();
    let said = |name: &str, value: &str| {
        let arguments =
            "run int8-attention -i int8-attention.safetensors -o out --device sim --verbose --out-dtype bf16";
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrokern"));
        command.args(arguments.split(' ')).current_dir(&folder).env(name, value);
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };
    assert!(said("FERROKERN_ARCH", "sm_90").contains("in the Hopper tier"));
    assert!(said("FERROKERN_ARCH", "sm_89").contains("passed over: the device's tier is Ampere"));
    assert!(said("FERROKERN_GENERAL_ONLY", "1").contains("in the general tier"));
    assert!(said("FERROKERN_ARCH", "sm_75").contains("error: FERROKERN_ARCH must be sm_80"));
}

#[test]
fn an_ops_help_lists_its_tensors_and_flags() {
    let help = String::from_utf8(ferrokern(Path::new("."), "run int8-attention --help").stdout).unwrap();
    assert!(
        ["--no-causal", "--out-dtype", "[default: f32]", "kv_lens (optional)"].iter().all(|part| help.contains(part)),
        "{help}"
    );
}
