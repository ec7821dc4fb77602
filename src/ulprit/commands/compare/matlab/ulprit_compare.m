function report = ulprit_compare(results, op, inputs, folder)
%ULPRIT_COMPARE Is the difference rounding or a bug? Runs "ulprit compare" on arrays of this session.
%   ulprit_compare(C, 'matmul', {A, B}) judges one result, and {C1, C2} several. gpuArrays are gathered.
%   ulprit_compare({C1, C2}) describes how two results differ.
%   ulprit_compare(@(A, B) gpuArray(A) * B, 'matmul', {A, B}) calls the function: on these inputs, on inputs of
%   plus and minus one where that makes sums exact, and if it is wrong on smaller sizes. Give one function for
%   each card in a cell.
%
%   It returns a struct with the overall verdict, the verdicts of the results, and for each function its
%   first_wrong_size, or NaN. The page goes into FOLDER, by default ulprit-report. Set the environment variable
%   ULPRIT_COMMAND if ulprit is not on the path.

if nargin < 2, op = ''; end
if nargin < 3, inputs = {}; end
if nargin < 4, folder = 'ulprit-report'; end
if ~iscell(results), results = {results}; end
if ~iscell(inputs), inputs = {inputs}; end
if isa(op, 'string'), op = char(op); end
if isa(folder, 'string'), folder = char(folder); end
if ~ischar(op) || ~isempty(regexp(op, '\W', 'once'))
    error('ulprit:usage', 'The op must be a name like ''matmul''.');
end
scratch = tempname();
mkdir(scratch);
cleanup = onCleanup(@() remove_folder(scratch));

values = results;
is_function = cellfun(@(each) isa(each, 'function_handle'), results);
for k = find(is_function(:)')
    values{k} = results{k}(inputs{:});
end
[report, summary] = judged(values, op, inputs, scratch, folder);
fprintf('%s', summary);

report.first_wrong_size = nan(size(results));
for k = find(is_function(:)')
    is_wrong = @(n) is_wrong_at(n, results{k}, op, inputs, scratch);
    largest = max(cellfun(@(each) max(size(each)), inputs));
    if strcmp(report.verdicts{k}, 'bug') || is_wrong(largest)
        report.verdicts{k} = 'bug';
        report.verdict = 'bug';
        report.first_wrong_size(k) = first_wrong(is_wrong, largest);
        fprintf('Function %d is wrong at size %d and right at %d.\n', k, report.first_wrong_size(k) - [0, 1]);
    elseif is_exact_on_integers(op)
        fprintf('Function %d is right on inputs of plus and minus one, where no rounding occurs.\n', k);
    end
end
end

function high = first_wrong(is_wrong, high)
% Failure need not grow with size, so powers of two come first, and bisection only between two of them.
low = 0;
for n = 2 .^ (2:nextpow2(high) - 1)
    if is_wrong(n), high = n; break; end
    low = n;
end
n = high - 1;
while high - low > 1
    if is_wrong(n), high = n; else, low = n; end
    n = floor((low + high) / 2);
end
end

function answer = is_exact_on_integers(op)
answer = any(strcmp(op, {'matmul', 'mtimes', 'dot', 'sum', 'cumsum', 'conv', 'conv2'}));
end

function answer = is_wrong_at(n, kernel, op, inputs, scratch)
for k = 1:numel(inputs)
    index = arrayfun(@(length) 1:min(length, n), size(inputs{k}), 'UniformOutput', false);
    inputs{k} = inputs{k}(index{:});
    if is_exact_on_integers(op)
        % Signs from a sine leave the session's random stream alone.
        inputs{k}(:) = 1 - 2 * (mod(1e5 * sin(k + (1:numel(inputs{k}))), 1) < 0.5);
    end
end
report = judged({kernel(inputs{:})}, op, inputs, scratch, scratch);
answer = strcmp(report.verdict, 'bug');
end

function [report, summary] = judged(results, op, inputs, scratch, folder)
file = fullfile(scratch, 'run.mat');
arguments_text = '';
for k = 1:numel(results)
    saved.(sprintf('result%d', k)) = on_the_host(results{k});
    arguments_text = [arguments_text ' ' quoted(sprintf('%s:result%d', file, k))]; %#ok<AGROW>
end
for k = 1:numel(inputs)
    saved.(sprintf('input%d', k)) = on_the_host(inputs{k});
    arguments_text = [arguments_text ' --input ' quoted(sprintf('%s:input%d', file, k))]; %#ok<AGROW>
end
if ~isempty(op), arguments_text = [arguments_text ' --op ' op]; end
about = whos('saved');
if about.bytes < 2^31
    format = '-v6';
elseif exist('OCTAVE_VERSION', 'builtin')
    format = '-hdf5';
else
    format = '-v7.3';
end
save(format, file, '-struct', 'saved');

command = getenv('ULPRIT_COMMAND');
if isempty(command), command = 'ulprit'; end
% MATLAB puts its own, older C++ library on this path, and NumPy cannot load with that.
if isunix(), command = [without_matlabs_libraries() command]; end
[status, summary] = system([command ' compare' arguments_text ' --out ' quoted(folder) ' 2>&1']);
summary = strrep(strrep(summary, [file ':'], ''), file, 'this session');
if isempty(strfind(summary, 'report.json')) || status > 2
    error('ulprit:failed', '%s', summary);
end
stored = jsondecode(fileread(fullfile(folder, 'report.json')));
report = struct('verdict', stored.verdict, 'verdicts', {{}});
if isfield(stored, 'subjects'), report.verdicts = struct2cell(stored.subjects)'; end
end

function prefix = without_matlabs_libraries()
folders = strsplit(getenv('LD_LIBRARY_PATH'), pathsep());
others = folders(~strncmp(folders, matlabroot(), numel(matlabroot())));
prefix = ['LD_LIBRARY_PATH=' quoted(strjoin(others, pathsep())) ' '];
end

function value = on_the_host(value)
if isa(value, 'gpuArray') || isa(value, 'distributed'), value = gather(value); end
value = full(value);
end

function text = quoted(text)
text = ['''' strrep(text, '''', '''\''''') ''''];
end

function remove_folder(folder)
if exist('OCTAVE_VERSION', 'builtin'), confirm_recursive_rmdir(false, 'local'); end
rmdir(folder, 's');
end
