#!/usr/bin/env bash
# The commands that made every committed run, in one function for each archive under results/.
#
#   scripts/reproduce_results.sh GROUP [KEY=VALUE...]
#
# The overrides, such as data_root=DIR, apply to every command. Rows go to results/local/GROUP, and
# the same command resumes. A utility cost includes a latency, so use an idle machine.
set -euo pipefail

run_gcdbench() {
    "${PYTHON:-python}" -m gcdbench "${shared_overrides[@]}" "$@" \
        "results_dir=results/local/$group" ${user_overrides[@]+"${user_overrides[@]}"}
}

# results/cifar10/baselines.tar.xz, which the wheel ships for experiment=table1_row.
# Delete it before archiving the new rows, if they replace stale ones.
reproduce_baselines() {
    shared_overrides=(experiment=table1)
    run_gcdbench model=resnet20 samples=200
}

# results/cifar10/runs.tar.xz
reproduce_cifar10() {
    shared_overrides=(dataset=cifar10 clean_samples=1000)
    run_gcdbench experiment=table4 model=resnet20 samples=100 protocol=paper,strict
    shared_overrides+=(model=resnet20_robust attack.eps=8/255 samples=50)
    shared_overrides+=(defense=none,label_only,aaa_sine,rls,irnd,gcd)
    run_gcdbench experiment=audit
    run_gcdbench attack=square_linf,bandit_linf,sign_linf
}

# results/imagenet/runs.tar.xz, on the images that its NOTE.txt describes
reproduce_imagenet() {
    shared_overrides=(dataset=imagenet model=resnet50)
    run_gcdbench experiment=table3
    run_gcdbench attack=none clean_samples=1000
    run_gcdbench experiment=table2 attack=square_linf samples=100 queries=200 clean_samples=100
}

# results/protocols/runs.tar.xz
reproduce_protocols() {
    shared_overrides=(dataset=cifar10 model=resnet20 clean_samples=100)
    # Cells under both protocols.
    local both=protocol=paper,strict
    run_gcdbench defense=rls,aaa_sine,gcd attack=eot,pendulum samples=60 queries=300 $both seed=0,1
    run_gcdbench defense=gcd attack=pendulum samples=60 queries=300 protocol=paper seed=2
    run_gcdbench defense=gcd attack=pendulum samples=60 queries=300 'seed=range(2,8)'
    run_gcdbench defense=rls attack=square_linf samples=100 queries=150 $both seed=0,1,2
    run_gcdbench defense=rls attack=bandit_linf samples=200 queries=160 seed=0,1
    run_gcdbench model=resnet18 defense=rls attack=bandit_linf samples=100 $both
    run_gcdbench defense=ornd attack=bandit_linf samples=100
    run_gcdbench attack=square_l2 samples=200 queries=400 seed=0,1
    # The other cells that docs/findings.md compares with the authors' code.
    shared_overrides+=(protocol=paper)
    run_gcdbench defense=rls attack=bandit_linf samples=200 queries=160 seed=0,1,2,3
    run_gcdbench attack=square_l2 samples=200 queries=400 seed=0,1,2,3
    run_gcdbench defense=ornd attack=bandit_linf samples=100 seed=0,1
    run_gcdbench defense=irnd attack=bandit_linf samples=100 queries=700 seed=0,1
    run_gcdbench attack=bandit_l2 samples=60 queries=400 seed=0,1
    run_gcdbench defense=ornd attack=square_l2 samples=100 queries=600 seed=0,1
    run_gcdbench defense=ornd attack=sign_linf samples=100 queries=400 seed=0,1
    run_gcdbench attack=brusle_l0 samples=100 queries=400 seed=0,1
    # Square against its authors' runs.
    shared_overrides=(dataset=imagenet model=resnet50 clean_samples=100)
    run_gcdbench samples=100
}

# results/cifar10-v1/runs.tar.xz. Releases up to 0.2.0 made the rows of both -v1 directories. The
# same commands now draw other random numbers, and an audit runs the current attack list.
reproduce_cifar10_v1() {
    shared_overrides=(dataset=cifar10 protocol=strict clean_samples=1000)
    local solvers=(defense=gcd defense.solver=exact,trust_constr samples=50)
    local audit=(experiment=audit attack.eps=8/255)
    run_gcdbench experiment=table1
    run_gcdbench experiment=table1 model=resnet20 samples=200
    run_gcdbench experiment=table4 model=resnet20 samples=100
    run_gcdbench model=resnet18 defense=gcd attack=reverse,tail,pendulum samples=1000
    run_gcdbench model=resnet20 "${solvers[@]}" attack=square_linf,pendulum,reverse,tail queries=300
    run_gcdbench model=resnet20 "${solvers[@]}" experiment=table1
    run_gcdbench model=resnet18 "${solvers[@]}" attack=brusle_l0
    run_gcdbench model=resnet20 defense=gcd defense.bounded=true attack=none
    run_gcdbench "${audit[@]}" model=resnet18 samples=1000 defense=gcd
    run_gcdbench "${audit[@]}" model=resnet18 samples=50 defense=none,gcd,aaa_sine,rfd,label_only,lookalike
    run_gcdbench "${audit[@]}" model=resnet20 "${solvers[@]}"
    run_gcdbench "${audit[@]}" model=resnet20 samples=200 surrogates=resnet18 \
        defense=none,irnd,ornd,rfd,rls,aaa_sine,aaa_linear,gcd,gcd_fast,label_only,rounded,top_k,blacklight,lookalike
    run_gcdbench experiment=audit attack.eps=4/255 model=resnet20 defense=none,label_only,rfd,gcd,aaa_sine
    run_gcdbench experiment=figure2
    run_gcdbench experiment=figure2 defense=gcd defense.solver=trust_constr
}

# results/imagenet-v1/runs.tar.xz, on the images that its NOTE.txt describes
reproduce_imagenet_v1() {
    shared_overrides=(dataset=imagenet protocol=strict model=resnet50 clean_samples=1000)
    run_gcdbench experiment=table2 samples=50
    run_gcdbench experiment=table3
    run_gcdbench experiment=table4 samples=50 queries=200
    run_gcdbench experiment=figure1
    run_gcdbench defense=gcd_fast,label_only attack=none
    run_gcdbench defense=gcd attack=reverse,tail,pendulum,weave_labels samples=50
    run_gcdbench defense=gcd defense.solver=exact,trust_constr attack=tail samples=50 queries=200
    run_strongest_attacks samples=20 queries=300
    shared_overrides=(dataset=imagenet protocol=strict model=vit_b16_timm clean_samples=20)
    shared_overrides+=(samples=20 queries=300)
    run_gcdbench experiment=table4
    run_gcdbench defense=gcd_fast attack=none
    run_gcdbench defense=none attack=square_linf
    run_gcdbench defense=aaa_sine attack=weave_labels
    run_strongest_attacks
}

run_strongest_attacks() {
    run_gcdbench defense=gcd attack=weave_labels "$@"
    run_gcdbench defense=aaa_sine attack=ruler "$@"
    run_gcdbench defense=rls attack=scale_free "$@"
}

group=${1:-}
user_overrides=("${@:2}")
if ! declare -F "reproduce_${group//-/_}" > /dev/null; then
    groups=$(compgen -A function reproduce_ | sed 's/^reproduce_//; s/_/-/g' | xargs)
    echo "Usage: $0 GROUP [KEY=VALUE...], where GROUP is one of: $groups" >&2
    exit 2
fi
"reproduce_${group//-/_}"
